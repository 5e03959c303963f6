package state

import (
	"slices"
	"strings"
	"sync"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
)

const maxGauges = 8

// QuotaPacer delays calls, in FIFO order, until the quotas that a server announces allow them. Its zero value admits everything.
type QuotaPacer struct {
	mu                       sync.Mutex
	gauges                   []namedGauge
	sentCount, finishedCount int64
	queue                    waitQueue[QuotaTicket]
}

type namedGauge struct {
	name string
	gauge
}

// QuotaTicket is an admitted call, which must be passed to Finish.
type QuotaTicket struct {
	number, finishedCount int64 // number is zero for a call that was not counted
	sentAt                clock.Instant
	isCharged             bool // to the gauges
}

// Enter returns a ticket, or a waiter that must be passed to Leave. A call that cannot wait, because
// the quota returns after latest or the queue is full, gets a ticket: only the server knows if it will be rejected.
func (p *QuotaPacer) Enter(latest clock.Instant) (QuotaTicket, *ScheduledWaiter[QuotaTicket]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := clock.Now()
	if at := p.getAdmissionTime(now); at <= now && p.queue.len() == 0 {
		return p.admit(now, false), nil
	} else if at >= latest || p.queue.len() >= MaxWaiters {
		p.sentCount++ // it is expected to be rejected, and so to take nothing
		return QuotaTicket{p.sentCount, p.finishedCount, now, false}, nil
	}
	return QuotaTicket{}, p.queue.add(p, now, false)
}

// Leave ends the wait of w, and reports whether it has a ticket.
func (p *QuotaPacer) Leave(w *ScheduledWaiter[QuotaTicket]) (QuotaTicket, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.queue.remove(p, w)
}

// Finish ends t. quotas are those of its response, or nil.
func (p *QuotaPacer) Finish(t QuotaTicket, quotas []httpsyntax.Quota, isRejected bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := clock.Now()
	if t.number > 0 {
		p.finishedCount++
	} else {
		t.sentAt = now
	}
	if len(quotas) == 0 && t.isCharged {
		for i := range p.gauges {
			p.gauges[i].refund(t, now)
		}
	}
	for _, q := range quotas {
		index := slices.IndexFunc(p.gauges, func(g namedGauge) bool { return g.name == q.Name })
		if index < 0 && len(p.gauges) < maxGauges {
			index, p.gauges = len(p.gauges), append(p.gauges, namedGauge{name: strings.Clone(q.Name)})
		}
		if q.Name = ""; index >= 0 && q.Remaining >= 0 {
			p.gauges[index].observe(q, t, p.sentCount-t.finishedCount-1, isRejected, now)
		}
	}
	p.queue.admitDue(p, now)
}

func (p *QuotaPacer) getAdmissionTime(now clock.Instant) clock.Instant {
	at := now
	for i := range p.gauges {
		at = max(at, p.gauges[i].getAdmissionTime(now))
	}
	return at
}

func (p *QuotaPacer) admit(now clock.Instant, hasWaited bool) QuotaTicket {
	for i := range p.gauges {
		p.gauges[i].take(now, hasWaited)
	}
	p.sentCount++
	return QuotaTicket{p.sentCount, p.finishedCount, now, true}
}

func (p *QuotaPacer) admitWaiter(now clock.Instant) QuotaTicket { return p.admit(now, true) }

func (p *QuotaPacer) getLock() *sync.Mutex { return &p.mu }
