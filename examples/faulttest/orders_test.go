package faulttest

import (
	"io"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// server simulates the real API.
type server struct {
	mu     sync.Mutex
	orders []byte
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	item, err := io.ReadAll(r.Body)
	if err != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.orders = append(s.orders, item...)
	_, _ = w.Write(s.orders)
}

// newShop builds the client as production does, but on a chaos transport instead of the
// network. Call it inside synctest.Test, where waits take no real time.
func newShop(t *testing.T, rules ...chaos.Rule) (Shop, *chaos.Transport) {
	faults := chaos.New(chaos.Handler(&server{}), rules...)
	t.Cleanup(func() { t.Log(faults) }) // the seed and the log, shown on failure or with -v

	client, err := roundtripper.Wrap(&http.Client{Transport: faults}, policies.Default())
	require.NoError(t, err)
	return Shop{HTTP: client, URL: "https://shop.test"}, faults
}

func TestReadIsRetriedAfter503AndStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shop, faults := newShop(t, chaos.Sequence(chaos.Status(503), chaos.Hang()))
		start := time.Now()

		_, err := shop.Orders(t.Context())

		require.NoError(t, err)
		assert.Equal(t, chaos.Stats{Requests: 3, Faults: 2, Deliveries: 1}, faults.Stats())
		assert.InDelta(t, 30, time.Since(start).Seconds(), 1, "one attempt timeout, and two short backoffs")
	})
}

func TestOrderWithLostResponseIsProcessedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shop, _ := newShop(t, chaos.LoseReply().Method("POST").First(1))

		require.ErrorIs(t, shop.Place(t.Context(), "pizza"), policies.ErrOutcomeUnknown)

		orders, err := shop.Orders(t.Context())
		require.NoError(t, err)
		assert.Equal(t, "pizza", orders)
	})
}

func TestStalledResponseIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shop, faults := newShop(t)
		require.NoError(t, shop.Place(t.Context(), "pizza"))
		faults.SetRules(chaos.Download.Stall(2, chaos.Forever))

		_, err := shop.Orders(t.Context())

		assert.ErrorIs(t, err, bodydeadline.ErrIdle)
	})
}

// The seed differs on each run. To repeat one, pass the printed seed to SetSeed.
func TestRandomFaultsNeverDuplicateAnOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shop, faults := newShop(t,
			chaos.LongTail(50*time.Millisecond, 5*time.Second),
			chaos.Refuse().Probability(0.2),
			chaos.LoseReply().Probability(0.2),
			chaos.Status(429, chaos.RetryAfter(time.Second)).Probability(0.1),
		)
		var successCount, unknownCount int
		for range 100 {
			if err := shop.Place(t.Context(), "x"); err == nil {
				successCount++
			} else if roundtripper.OutcomeUnknown(nil, err) {
				unknownCount++
			}
		}

		faults.SetEnabled(false)
		time.Sleep(time.Minute) // for the breaker to close, if it opened
		orders, err := shop.Orders(t.Context())
		require.NoError(t, err)
		assert.GreaterOrEqual(t, len(orders), successCount)
		assert.LessOrEqual(t, len(orders), successCount+unknownCount)
	})
}
