package benchmarks

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// workload prepares a library, and returns a function that performs count operations with it.
type workload func(testing.TB, library) (run func(count int))

func (prepare workload) benchmark(b *testing.B, lib library) {
	run := prepare(b, lib)
	b.ResetTimer()
	run(b.N)
}

// compareLibraries times each library alone, and then against the others. The first is the baseline.
func compareLibraries(b *testing.B, libraries []library, prepare workload) {
	forEachLibrary(b, libraries, prepare.benchmark)
	b.Run("ratio", func(b *testing.B) { reportRatios(b, libraries, prepare) })
}

// minBatchTime spans several garbage collections, so that a library pays for its own garbage.
const minBatchTime = 50 * time.Millisecond

// reportRatios alternates short batches, so that a change in the machine's speed affects all libraries alike.
// It reports medians over the rounds: each library's speed relative to the baseline, and the time that it adds.
func reportRatios(b *testing.B, libraries []library, prepare workload) {
	runs := make([]func(int), len(libraries))
	for i, lib := range libraries {
		runs[i] = prepare(b, lib)
	}
	batchSize := 1
	timeOperation := func(index int) float64 {
		start := time.Now()
		runs[index](batchSize)
		return float64(time.Since(start)) / float64(batchSize)
	}
	for timeOperation(0)*float64(batchSize) < float64(minBatchTime) {
		batchSize *= 2
	}
	speeds, addedTimes, times := make([][]float64, len(runs)), make([][]float64, len(runs)), make([]float64, len(runs))
	for b.Loop() {
		for _, index := range rand.Perm(len(runs)) {
			times[index] = timeOperation(index)
		}
		for i := range runs {
			speeds[i], addedTimes[i] = append(speeds[i], times[0]/times[i]), append(addedTimes[i], times[i]-times[0])
		}
	}
	b.ReportMetric(0, "ns/op")
	for i := 1; i < len(runs); i++ {
		b.ReportMetric(getMedian(speeds[i]), libraries[i].name+"-speed")
		b.ReportMetric(getMedian(addedTimes[i]), libraries[i].name+"-added-ns")
	}
}

func getMedian(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}
