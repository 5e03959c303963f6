package redislimit

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	_ "embed"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

// reservationHorizon is how far ahead a start time is reserved in Redis. It bounds
// the quota that cancelled calls waste, and the reservations that a restart loses.
const reservationHorizon = 100 * time.Millisecond

var (
	//go:embed reserve.lua
	reserveSource string
	reserveScript = redis.NewScript(reserveSource)
	dequeueScript = redis.NewScript(`redis.call('ZREM', KEYS[2], ARGV[1]) return redis.call('ZREM', KEYS[3], ARGV[1])`)
)

// digest replaces a key, which may be a secret, in Redis and in memory.
type digest [16]byte

func hashKey(secret []byte, key string) digest {
	mac := hmac.New(sha256.New, secret)
	mac.Write([]byte(key))
	return digest(mac.Sum(nil))
}

// ticket identifies one call in the queue of a key.
type ticket struct {
	key digest
	id  string
	// arrival orders the queue, and is zero until Redis assigns it. Sending it back
	// restores the call's position after its lease expired or Redis restarted.
	arrival int64
}

// reserveStatus has the values of reserve.lua.
type reserveStatus int64

const (
	statusRejected reserveStatus = iota
	statusQueued
	statusGranted
)

// reserveResult is the result of reserve.lua on this process's clock.
type reserveResult struct {
	status reserveStatus
	// at is the start time, which is an estimate if rejected, or the next poll if queued.
	at      time.Time
	emptyAt time.Time // when the whole burst is available again
	arrival int64
}

// sharedSchedule is the schedule in Redis.
type sharedSchedule struct {
	client   redis.Scripter
	prefix   string
	interval time.Duration
	burst    int
}

// reserve enqueues t, or renews its lease, unless its start time is beyond maxWait.
// knownBacklog replaces the state of a key that Redis has lost.
func (s *sharedSchedule) reserve(ctx context.Context, t ticket, maxWait, knownBacklog time.Duration) (reserveResult, error) {
	return s.runReserveScript(ctx, t, s.interval, maxWait, reservationHorizon, knownBacklog)
}

// probe makes a reservation of zero length, which is always granted and so runs
// every write. A PING would also succeed on a read-only Redis or another shard.
func (s *sharedSchedule) probe(ctx context.Context, key digest, knownBacklog time.Duration) error {
	const unlimited = 100 * year
	_, err := s.runReserveScript(ctx, ticket{key: key, id: "probe"}, 0, unlimited, unlimited, knownBacklog)
	return err
}

func (s *sharedSchedule) dequeue(ctx context.Context, t ticket) error {
	return dequeueScript.Run(ctx, s.client, s.formatKeys(t.key), t.id).Err()
}

func (s *sharedSchedule) runReserveScript(ctx context.Context, t ticket, interval, maxWait, horizon, knownBacklog time.Duration) (reserveResult, error) {
	sentAt := time.Now()
	values, err := reserveScript.Run(ctx, s.client, s.formatKeys(t.key),
		t.id, t.arrival, interval.Seconds(), s.burst, maxWait.Seconds(), horizon.Seconds(), knownBacklog.Seconds()).Int64Slice()
	if err != nil {
		return reserveResult{}, err
	}
	if len(values) != 4 {
		return reserveResult{}, fmt.Errorf("the script returned %d values, expected 4", len(values))
	}
	// Measured from the response, a start is never early. Measured from the request, a poll is never late.
	status, referenceTime := reserveStatus(values[0]), time.Now()
	if status == statusQueued {
		referenceTime = sentAt
	}
	return reserveResult{
		status:  status,
		at:      referenceTime.Add(time.Duration(values[1]) * time.Microsecond),
		emptyAt: sentAt.Add(time.Duration(values[2]) * time.Microsecond),
		arrival: values[3],
	}, nil
}

// formatKeys returns the script's KEYS. The hash tag puts all three in one cluster slot.
func (s *sharedSchedule) formatKeys(key digest) []string {
	schedule := s.prefix + hex.EncodeToString(key[:])
	taggedKey := s.prefix + "{" + schedule + "}"
	return []string{schedule, taggedKey + ":queue", taggedKey + ":leases"}
}
