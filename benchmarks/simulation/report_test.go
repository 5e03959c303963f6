package simulation

import (
	"flag"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

var (
	report          = flag.Bool("report", false, "print the tables and draw the chart")
	seedCount       = flag.Int("seeds", 5, "runs behind each metric of the report")
	firstSeed       = flag.Uint64("seed", 1001, "the first seed")
	scenarioPattern = flag.String("only", "", "report only the scenarios that match this regular expression")
)

func TestReport(t *testing.T) {
	if !*report {
		t.Skip("needs -report")
	}
	printComparison(t, "Goals", listGoalScenarios(time.Minute))
	printComparison(t, "Trade-offs", listTradeOffScenarios())
	printComparison(t, "Other rates and lengths", listVariations())
	printSettingsComparison(t)
	if s := newOutageScenario(100, time.Minute); s.isSelected() {
		drawOutage(t, s, "../../docs/outage.png")
	}
}

// collectSamples returns each metric's values, one for each seed.
func (s scenario) collectSamples(t *testing.T, lib library, seeds int) [][]float64 {
	t.Helper()
	values := make([][]float64, len(s.metrics))
	for n := range uint64(seeds) {
		result := s.run(t, lib, *firstSeed+n)
		for i, m := range s.metrics {
			values[i] = append(values[i], m.compute(result))
		}
	}
	return values
}

func computeMedian(values []float64) float64 { return computeQuantile(values, 0.5) }

func (m metric) findWorst(values []float64) float64 {
	if m.isHigherBetter {
		return slices.Min(values)
	}
	return slices.Max(values)
}

func printComparison(t *testing.T, title string, scenarios []scenario) {
	columns := []string{"scenario", "figure"}
	for _, lib := range libraries {
		columns = append(columns, lib.name)
	}
	printHeader(title, append(columns, "its worst run", "goal")...)
	for _, s := range scenarios {
		if !s.isSelected() {
			continue
		}
		var samples [][][]float64
		for _, lib := range libraries {
			samples = append(samples, s.collectSamples(t, lib, *seedCount))
		}
		for i, m := range s.metrics {
			row := []string{formatFirstRowCell(i, s.name), m.name}
			for _, sample := range samples {
				row = append(row, m.format(computeMedian(sample[i])))
			}
			holdfastValues, goal := samples[len(samples)-1][i], m.formatGoal()
			if !m.meetsGoal(computeMedian(holdfastValues)) {
				goal += " **missed**"
			}
			printRow(append(row, m.format(m.findWorst(holdfastValues)), goal)...)
		}
	}
}

func (s scenario) isSelected() bool { return regexp.MustCompile(*scenarioPattern).MatchString(s.name) }

func formatFirstRowCell(row int, text string) string {
	if row > 0 {
		return ""
	}
	return text
}

func printHeader(title string, columns ...string) {
	fmt.Printf("\n## %s\n\n", title)
	printRow(columns...)
	fmt.Println(strings.Repeat("|---", len(columns)) + "|")
}

func printRow(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }
