package chaos

import (
	"hash/fnv"
	"net/http"
)

// maxIdentities bounds the memory of a requestSeeder.
const maxIdentities = 1 << 18

// requestSeeder derives a seed for each request from its identity and from how many
// identical requests preceded it, so the seed does not depend on other requests.
type requestSeeder struct {
	seed        uint64
	occurrences map[uint64]uint64 // by identity
	// generation counts resets of occurrences, so that a reset does not repeat seeds.
	generation uint64
}

func (s *requestSeeder) nextSeed(identity uint64) uint64 {
	if s.occurrences == nil || len(s.occurrences) == maxIdentities && s.occurrences[identity] == 0 {
		s.occurrences = map[uint64]uint64{}
		s.generation++
	}
	s.occurrences[identity]++
	return deriveSeed(deriveSeed(deriveSeed(s.seed, s.generation), identity), s.occurrences[identity])
}

// hashIdentity omits what usually differs between runs of one test: the port of a
// test server, and headers such as trace IDs and generated idempotency keys.
func hashIdentity(req *http.Request) uint64 {
	hash := fnv.New64a()
	for _, part := range [...]string{getMethod(req), req.URL.Hostname(), req.URL.Path, req.URL.RawQuery} {
		_, _ = hash.Write([]byte(part))
		_, _ = hash.Write([]byte{0})
	}
	return hash.Sum64()
}

// deriveSeed returns the output at index of the SplitMix64 generator started from seed.
func deriveSeed(seed, index uint64) uint64 {
	z := seed + (index+1)*0x9e3779b97f4a7c15
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}
