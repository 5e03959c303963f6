package redislimit

import (
	"encoding/binary"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestLocalKeysAreBoundedAndEvicted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		schedule := localSchedule{interval: time.Minute, burst: 1, queues: map[digest]*localQueue{}}
		tryStart := func(key digest) bool {
			queue, _ := schedule.enqueue(key)
			if schedule.tryStart(queue, time.Now()) > 0 {
				schedule.dequeue(queue)
				return false
			}
			return true
		}
		startCount := 0
		for i := range uint32(maxKeys + 100) {
			key := digest{15: 1}
			binary.BigEndian.PutUint32(key[:], i)
			if tryStart(key) {
				startCount++
			}
		}
		assert.Equal(t, maxKeys+1, startCount, "the keys past the limit share one schedule")
		assert.Len(t, schedule.queues, maxKeys+1)

		time.Sleep(2 * time.Minute)
		assert.True(t, tryStart(digest{1}))
		assert.Len(t, schedule.queues, 1)
	})
}
