package simulation

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

var (
	familyRuns     = flag.Int("families", 0, "scenarios to draw from each family, for every library")
	libraryPattern = flag.String("library", "", "run only the libraries that match this regular expression")
)

func isHealthy(c *call) bool { return !c.isAffected }

var healthyMedian = newLatencyMetric("median", 0.5, isHealthy)

func getHealthySuccess(result *runResult) float64 {
	return 100 * computeRatio(countMatches(result.calls, func(c *call) bool { return isHealthy(c) && c.succeeded }), countMatches(result.calls, isHealthy))
}

func checkSuccess(actual *runResult, minimum float64) string {
	if value := getHealthySuccess(actual); value < minimum {
		return fmt.Sprintf("success is %.1f%%, under %.1f%%. ", value, minimum)
	}
	return ""
}

func checkMedian(actual, baseline *runResult, factor float64) string {
	if value, limit := healthyMedian.compute(actual), factor*healthyMedian.compute(baseline); value > limit {
		return fmt.Sprintf("the median is %.3fs, over %.3fs", value, limit)
	}
	return ""
}

func checkNoRegression(actual, baseline *runResult) string {
	return checkSuccess(actual, getHealthySuccess(baseline)-1) + checkMedian(actual, baseline, 1.25)
}

func checkLatencyShift(actual, baseline *runResult) string {
	return checkSuccess(actual, 100) + checkMedian(actual, baseline, 1.5)
}

func checkBaselineSuccess(actual, baseline *runResult) string {
	return checkSuccess(actual, getHealthySuccess(baseline))
}

func checkRestart(actual, _ *runResult) string { return checkSuccess(actual, 99.5) }

func checkLoad(maximum float64) func(actual, baseline *runResult) string {
	return func(actual, _ *runResult) string {
		if value := loadMetric.compute(actual); value > maximum {
			return fmt.Sprintf("%.3f attempts a call, over %v", value, maximum)
		}
		return ""
	}
}

// run draws one scenario, and returns why each library misses the goal, or nothing if it meets it.
func (f family) run(t *testing.T, libs []library, seed uint64) (name string, misses []string) {
	s := f.draw(rand.New(rand.NewPCG(seed, 1)))
	baseline := s.run(t, bare, seed)
	for _, lib := range libs {
		actual := baseline
		if lib.name != bare.name {
			actual = s.run(t, lib, seed)
		}
		misses = append(misses, f.check(actual, baseline))
	}
	return s.name, misses
}

func TestDefaultsPassEveryFamily(t *testing.T) {
	checkFamilies(t, families, holdfast)
}

func TestLoadBalancerPassesEveryFamily(t *testing.T) { checkFamilies(t, balancerFamilies, balanced) }

func checkFamilies(t *testing.T, families []family, lib library) {
	for _, f := range families {
		t.Run(f.name, func(t *testing.T) {
			t.Parallel()
			for seed := *firstSeed; seed < *firstSeed+3; seed++ {
				name, misses := f.run(t, []library{lib}, seed)
				assert.Empty(t, misses[0], "seed %d: %s", seed, name)
			}
		})
	}
}

// TestFamilies prints the fraction of scenarios that each library passes, and holdfast's misses.
func TestFamilies(t *testing.T) {
	if *familyRuns == 0 {
		t.Skip("needs -families N")
	}
	libs := slices.DeleteFunc(slices.Clone(libraries), func(lib library) bool { return !regexp.MustCompile(*libraryPattern).MatchString(lib.name) })
	printPassRates(t, "Scenarios passed", families, libs)
	printPassRates(t, "Load balancer scenarios passed", balancerFamilies, []library{balanced})
}

func printPassRates(t *testing.T, title string, families []family, libs []library) {
	columns := []string{"family"}
	for _, lib := range libs {
		columns = append(columns, lib.name)
	}
	printHeader(title, columns...)
	for _, f := range families {
		if !regexp.MustCompile(*scenarioPattern).MatchString(f.name) {
			continue
		}
		passCounts := make([]int, len(libs))
		for n := range uint64(*familyRuns) {
			name, misses := f.run(t, libs, *firstSeed+n)
			for i, miss := range misses {
				if miss == "" {
					passCounts[i]++
				} else if libs[i].name == holdfast.name {
					t.Errorf("%s, seed %d (%s): %s", f.name, *firstSeed+n, name, miss)
				}
			}
		}
		row := []string{f.name}
		for _, passCount := range passCounts {
			row = append(row, fmt.Sprintf("%.0f%%", math.Floor(100*computeRatio(passCount, *familyRuns))))
		}
		printRow(row...)
	}
}
