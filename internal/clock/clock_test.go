package clock

import (
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestFollowsVirtualTimeAndSaturates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := Now()
		assert.Positive(t, start)
		time.Sleep(time.Hour)
		assert.Equal(t, start.Add(time.Hour), Now())
		assert.True(t, Now().Time().Equal(time.Now()))
		assert.Equal(t, Never, start.Add(math.MaxInt64))
		assert.Equal(t, Never, start.After(-1))
	})
}
