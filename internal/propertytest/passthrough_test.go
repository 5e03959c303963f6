package propertytest_test

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"testing"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// insertPassThrough adds the pass-through layer, if the scenario has one, at an index up to maxIndex.
func (s *scenario) insertPassThrough(layers []roundtripper.Layer, maxIndex int, position string) []roundtripper.Layer {
	if s.passThrough == nil {
		return layers
	}
	index := s.passThrough.drawInt(0, maxIndex)
	name := drawChoice(s.passThrough, "clones the request", "copies the response", "wraps the response body", "traces", "derives a context")
	s.logSetup("pass-through %s at index %d %s", position, index, name)
	return slices.Insert(layers, index, func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(req *http.Request) (*http.Response, error) {
			resp, err := thirdPartyLayers[name](next, req)
			// A wrapper would hide that there is no body, so the permit would last until Close.
			if err == nil {
				if body, isWrapped := resp.Body.(closeHookBody); isWrapped && body.ReadCloser == http.NoBody {
					resp.Body, err = http.NoBody, body.Close()
				}
			}
			return resp, err
		})
	})
}

// formatResult formats the result of c and its send count.
func (c *call) formatResult() string {
	if c.returnedAt.Equal(c.cancelAt) {
		return "returned at its deadline" // an incomplete response ties with the timeout
	}
	sendCount := c.sendCount
	if c.scenario.reusesConnections {
		sendCount = 0 // the state of the pool decides whether net/http or holdfast resends, and Attempts counts both
	}
	status, report := 0, roundtripper.ReportOf(c.resp, c.err)
	if c.resp != nil {
		status = c.resp.StatusCode
	} else if holdfastErr := policies.AsError(c.err); holdfastErr != nil && holdfastErr.Timeout() {
		report.Declined = "" // it depends on which of two layers sees the timeout first
	}
	errorType := policies.ErrorType(c.err)
	if errors.Is(c.err, policies.ErrTotalTimeout) {
		errorType = "total_timeout" // only one layer's error also names a queue
	}
	return fmt.Sprintf("status %d, error %q, %+v, outcome unknown %t, %d sends",
		status, errorType, report, roundtripper.OutcomeUnknown(c.resp, c.err), sendCount)
}

// checkPassThrough runs a seed with and without a pass-through layer. Jitter is not seeded, so a call
// violates the invariant only if it has one result in every run without the layer, and never that result with it.
func checkPassThrough(t *testing.T, seed uint64) *scenario {
	const maxRuns = 40
	run := func(hasLayer bool) *scenario {
		s := newScenario(seed)
		if s.random.avoidsTies = true; hasLayer {
			s.passThrough = newRandomSource(^seed)
		}
		return runScenario(t, s)
	}
	baseline, layered := run(false), run(true)
	if len(baseline.violations) > 0 {
		return baseline
	}
	differing := maps.Clone(baseline.calls)
	for runCount, repeated, last := 1, baseline, layered; len(layered.violations) == 0; runCount++ {
		maps.DeleteFunc(differing, func(id string, c *call) bool {
			return c.formatResult() != repeated.calls[id].formatResult() || c.formatResult() == last.calls[id].formatResult()
		})
		if len(differing) == 0 {
			break
		}
		if runCount == maxRuns {
			id := slices.Min(slices.Collect(maps.Keys(differing)))
			layered.reportViolation(layered.calls[id], "a pass-through layer changed a result\nfrom %s\nto   %s\n", differing[id].formatResult(), layered.calls[id].formatResult())
			break
		}
		repeated, last = run(false), run(true)
	}
	layered.counts["compared with a pass-through layer"] = len(layered.calls)
	return layered
}
