package cache

import (
	"sync"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/roundtripper"
)

// maxBackground limits the flights that continue with no waiting call.
const maxBackground = 64

// flightGroup holds the flights that calls may join.
type flightGroup struct {
	mu         sync.Mutex
	joinable   map[flightID]*flight
	background atomic.Int32
}

// flightID prevents coalescing across an invalidation, or between calls with different options.
type flightID struct {
	location location
	options  roundtripper.CallInfo
}

func (c *call) getFlightID() flightID {
	return flightID{c.location, roundtripper.CallInfoFrom(c.req.Context())}
}

// joinOrStart returns a flight with a reference for c. It returns nil if the store has changed since
// the lookup of c.
func (g *flightGroup) joinOrStart(c *call) (f *flight, isLeader bool) {
	if c.skipCoalescing {
		f = newFlight(c)
	} else if f, isLeader = g.joinOrCreate(c); !isLeader {
		return f, false
	}
	go f.run()
	return f, true
}

func (g *flightGroup) joinOrCreate(c *call) (f *flight, created bool) {
	id := c.getFlightID()
	g.mu.Lock()
	defer g.mu.Unlock()
	// The age limit keeps a stalled flight from blocking every later call.
	if f := g.joinable[id]; f != nil && clock.Now().Sub(f.startedAt) < c.RefreshTimeout && f.join(c.req.Context()) {
		return f, false
	}
	// A flight stores its entry before it is removed, so either the flight or the entry is found.
	if location, entry := c.store.find(&c.cacheRequest); location != c.location || entry != c.entry {
		return nil, false
	}
	if g.joinable == nil {
		g.joinable = map[flightID]*flight{}
	}
	f = newFlight(c)
	f.id, g.joinable[id] = id, f
	return f, true
}

// refresh revalidates the entry of c in the background, unless maxBackground is reached.
func (g *flightGroup) refresh(c *call) {
	if g.background.Load() >= maxBackground {
		return
	}
	if f, created := g.joinOrCreate(c); f != nil {
		f.continueInBackground()
		f.release(nil)
		if created {
			go f.run()
		}
	}
}

// remove prevents further calls from joining f.
func (g *flightGroup) remove(f *flight) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.joinable[f.id] == f {
		delete(g.joinable, f.id)
	}
}
