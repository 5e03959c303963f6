package state

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/internal/clock"
)

func TestScopeIDDependsOnItsLevelAndThoseAbove(t *testing.T) {
	scopes := Scopes{1, 2, 3}
	for changedLevel, other := range map[int]Scopes{credentialLevel: {9, 2, 3}, routeLevel: {1, 9, 3}, pathLevel: {1, 2, 9}} {
		for level := range levelCount {
			isSame := level < changedLevel
			if level == sharedRouteLevel {
				isSame = changedLevel != routeLevel
			}
			assert.Equal(t, isSame, scopes.getID(level) == other.getID(level), "%v at level %d", other, level)
		}
	}
}

func TestZeroHashesGiveEachLevelItsOwnID(t *testing.T) {
	ids := map[uint64]bool{}
	for level := range levelCount {
		ids[Scopes{Path: 1}.getID(level)] = true
	}
	assert.Len(t, ids, levelCount)
}

func TestPostponedProbeDelaysOnlyNarrowerLevels(t *testing.T) {
	var schedule probeSchedule
	now := clock.Now()
	next := now.Add(time.Second)
	schedule.postpone(routeLevel, now, next)
	assert.Zero(t, schedule[credentialLevel])
	assert.Equal(t, next, schedule[routeLevel])
	assert.Greater(t, schedule[pathLevel], next)
}

func TestScopeMapEvictsUnusedEntries(t *testing.T) {
	const capacity = 4
	var scopes scopeMap[int]
	used, _ := scopes.add(0, capacity)
	evictedCount := 0
	for id := range uint64(100) {
		_, evicted := scopes.add(id+1, capacity)
		evictedCount += len(evicted)
		assert.Same(t, used, scopes.find(0))
		assert.LessOrEqual(t, scopes.len(), 2*capacity)
	}
	assert.Nil(t, scopes.find(1))
	assert.Equal(t, 101, scopes.len()+evictedCount, "add returns every entry that it evicts")
	scopes.remove(0)
	assert.Nil(t, scopes.find(0))
}
