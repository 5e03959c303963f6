package propertytest_test

import (
	"math/rand/v2"
	"sync"
	"time"
)

const ms = time.Millisecond

// randomSource makes seeded random choices, safe for concurrent use.
type randomSource struct {
	mu     sync.Mutex
	source *rand.Rand
	// avoidsTies makes delays irregular, so that the order of timers does not depend on the scheduler.
	avoidsTies bool
}

func newRandomSource(seed uint64) *randomSource {
	return &randomSource{source: rand.New(rand.NewPCG(seed, 0))}
}

// drawInt returns a number from low to high, both included.
func (random *randomSource) drawInt(low, high int) int {
	random.mu.Lock()
	defer random.mu.Unlock()
	return low + random.source.IntN(high-low+1)
}

func (random *randomSource) drawOneIn(n int) bool { return random.drawInt(1, n) == 1 }

// fork returns a source whose draws do not depend on the scheduling of other goroutines.
func (random *randomSource) fork() *randomSource {
	forked := newRandomSource(uint64(random.drawInt(0, 1<<30)))
	forked.avoidsTies = random.avoidsTies
	return forked
}

// drawDelay draws from few values, so that timers often fire together.
func (random *randomSource) drawDelay() time.Duration {
	delay := drawChoice(random, 0, ms, 10*ms, 100*ms, 500*ms, time.Second, 2*time.Second, 5*time.Second)
	if random.avoidsTies {
		delay += time.Duration(random.drawInt(1000, 900_000))
	}
	return delay
}

// drawSize is usually small, and sometimes at or beyond the 64 KiB buffer boundary.
func (random *randomSource) drawSize() int {
	if random.drawOneIn(12) {
		return drawChoice(random, 64<<10-1, 64<<10, 64<<10+1, 150<<10)
	}
	return drawChoice(random, 0, 1, random.drawInt(2, 300), random.drawInt(2, 300), random.drawInt(300, 6000))
}

func drawChoice[T any](random *randomSource, choices ...T) T {
	return choices[random.drawInt(0, len(choices)-1)]
}

// randomBytes is the source of every body, so that a wrong offset gives wrong bytes.
var randomBytes = func() []byte {
	data := make([]byte, 256<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	return data
}()

// content names a slice of randomBytes.
type content struct{ offset, size int }

func (random *randomSource) drawContent() content {
	return content{random.drawInt(0, 100<<10), random.drawSize()}
}

func (c content) getBytes() []byte { return randomBytes[c.offset : c.offset+c.size] }
