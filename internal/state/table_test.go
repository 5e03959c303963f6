package state

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/internal/clock"
)

func TestTableEvictsIdleEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[string, int]
		add := func(key string) *Entry[int] { return table.Add(key, func(*int) {}) }
		idle, used := add("idle"), add("used")
		add("pinned").Pin()
		add("reserved").MarkUsedUntil(clock.Now().Add(time.Hour))
		for range 12 {
			time.Sleep(time.Minute)
			assert.Same(t, used, table.Find("used"))
		}
		assert.Nil(t, table.Find("idle"))
		assert.False(t, idle.Pin(), "an evicted entry cannot be pinned")
		assert.NotNil(t, table.Find("pinned"))
		assert.NotNil(t, table.Find("reserved"))
	})
}

func TestFullTableEvictsTheLeastRecentlyUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[int, int]
		for key := range MaxEntries {
			table.Add(key, func(*int) {})
			time.Sleep(time.Millisecond)
		}
		table.Find(0)
		table.Add(MaxEntries, func(*int) {})
		assert.EqualValues(t, MaxEntries*3/4+1, table.size.Load())
		assert.NotNil(t, table.Find(0))
		assert.Nil(t, table.Find(1))
		assert.NotNil(t, table.Find(MaxEntries-1))
	})
}

func TestFullTableKeepsRetainedEntriesUntilTheirTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[int, int]
		add := func(key int) *Entry[int] { return table.Add(key, func(*int) {}) }
		for key := range MaxEntries + 1 {
			add(key).RetainUntil(clock.Now().Add(10 * time.Second))
		}
		assert.Equal(t, MaxEntries+1, table.Len())

		time.Sleep(2 * time.Minute)
		table.Find(0) // sweeps
		assert.Less(t, table.Len(), MaxEntries)
	})
}

func TestRetainedEntryIsNotIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[int, int]
		entry := table.Add(0, func(*int) {})
		entry.RetainUntil(clock.Now().Add(time.Hour))
		entry.RetainUntil(clock.Now().Add(time.Second))
		time.Sleep(59 * time.Minute)
		assert.Same(t, entry, table.Find(0))
	})
}

func TestTableFindsEveryEntryWhileItGrows(t *testing.T) {
	var table Table[int, int]
	var wg sync.WaitGroup
	for offset := range 4 {
		wg.Go(func() {
			for key := offset; key < 4000; key += 4 {
				table.Add(key, func(value *int) { *value = key })
				for _, earlier := range []int{offset, key} {
					if entry := table.Find(earlier); assert.NotNil(t, entry) {
						assert.Equal(t, earlier, entry.Value)
					}
				}
			}
		})
	}
	wg.Wait()
	assert.Len(t, slices.Collect(table.All()), 4000)
}
