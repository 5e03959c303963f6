package simulation

import (
	"bytes"
	"fmt"
	"image/color"
	"image/png"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgimg"
)

var (
	loadColor    = color.RGBA{R: 0xd5, G: 0x5e, A: 0xff}
	successColor = color.RGBA{G: 0x72, B: 0xb2, A: 0xff}
	faultColor   = color.Gray{Y: 0xe8}
)

func newSansFont(size vg.Length) font.Font {
	return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size}
}

// drawOutage writes a PNG with a column for each library: the load on the server above, and successes below.
func drawOutage(t *testing.T, s scenario, path string) {
	var loads, successes []*plot.Plot
	for _, lib := range libraries {
		result := s.run(t, lib, *firstSeed)
		var arrivalTimes, successTimes []time.Duration
		for _, a := range result.attempts {
			arrivalTimes = append(arrivalTimes, a.at)
		}
		for _, c := range result.calls {
			if c.succeeded {
				successTimes = append(successTimes, c.start+c.duration)
			}
		}
		sent := countMatches(arrivalTimes, s.fault.contains)
		loadPanel := newPanel(t, s, arrivalTimes, loadColor, fmt.Sprintf("%d attempts\nwhile down", sent))
		loadPanel.Title.Text = lib.name
		successPanel := newPanel(t, s, successTimes, successColor, "recovers in "+formatDuration(computeRecoveryTime(result)))
		successPanel.X.Label.Text = "seconds"
		loads, successes = append(loads, loadPanel), append(successes, successPanel)
	}
	loads[0].Y.Label.Text, successes[0].Y.Label.Text = "server load, attempts/s", "successful calls/s"

	img := vgimg.NewWith(vgimg.UseWH(900, 440), vgimg.UseDPI(144))
	page, rows := draw.New(img), [][]*plot.Plot{loads, successes}
	page.FillText(newCenteredStyle(17), vg.Point{X: page.Center().X, Y: page.Max.Y - 8},
		fmt.Sprintf("%v calls a second, and a server that is down for %v seconds (grey)", s.rate, (s.fault.to-s.fault.from).Seconds()))
	tiles := draw.Tiles{Rows: len(rows), Cols: len(libraries), PadTop: 40, PadBottom: 6, PadLeft: 8, PadRight: 12, PadX: 14, PadY: 12}
	for i, canvases := range plot.Align(rows, tiles, page) {
		for j, canvas := range canvases {
			rows[i][j].Draw(canvas)
		}
	}
	var file bytes.Buffer
	require.NoError(t, png.Encode(&file, img.Image()))
	require.NoError(t, os.WriteFile(path, file.Bytes(), 0o644))
}

func newCenteredStyle(size vg.Length) text.Style {
	return text.Style{Color: color.Black, Font: newSansFont(size), XAlign: text.XCenter, YAlign: text.YTop, Handler: plot.DefaultTextHandler}
}

// newPanel plots how many events fell in each second, with a note over the fault.
func newPanel(t *testing.T, s scenario, events []time.Duration, fill color.Color, annotation string) *plot.Plot {
	maxValue := 6 * s.rate
	perSecond := make(plotter.XYs, s.duration/time.Second+1)
	for i := range perSecond {
		perSecond[i].X = float64(i)
	}
	for _, at := range events {
		if at < s.duration {
			perSecond[at/time.Second].Y++
		}
	}
	from, to := s.fault.from.Seconds(), s.fault.to.Seconds()
	label, err := plotter.NewLabels(plotter.XYLabels{XYs: plotter.XYs{{X: (from + to) / 2, Y: 0.98 * maxValue}}, Labels: []string{annotation}})
	require.NoError(t, err)
	label.TextStyle[0] = newCenteredStyle(12)

	p := plot.New()
	p.Add(
		&plotter.Line{XYs: plotter.XYs{{X: from, Y: maxValue}, {X: to, Y: maxValue}}, FillColor: faultColor},
		&plotter.Line{XYs: perSecond, StepStyle: plotter.PostStep, FillColor: fill},
		label)
	p.Y.Min, p.Title.TextStyle.Font, p.Title.Padding = 0, newSansFont(15), 6
	for _, axis := range []*plot.Axis{&p.X, &p.Y} {
		axis.Padding, axis.Label.TextStyle.Font, axis.Tick.Label.Font = 0, newSansFont(13), newSansFont(11)
	}
	p.X.Tick.Marker, p.Y.Tick.Marker = newTicker(20), newTicker(s.rate)
	p.Y.Max = maxValue
	return p
}

func newTicker(step float64) plot.Ticker {
	return plot.TickerFunc(func(_, maxValue float64) (ticks []plot.Tick) {
		for at := 0.0; at <= maxValue; at += step {
			ticks = append(ticks, plot.Tick{Value: at, Label: formatInteger(at)})
		}
		return ticks
	})
}
