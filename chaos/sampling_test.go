package chaos

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSeederIsBoundedAndDoesNotRepeatAfterAReset(t *testing.T) {
	var seeder requestSeeder
	first := seeder.nextSeed(0)
	for identity := range uint64(maxIdentities) {
		seeder.nextSeed(identity + 1)
	}
	assert.Len(t, seeder.occurrences, 1)
	assert.NotEqual(t, first, seeder.nextSeed(0))
}
