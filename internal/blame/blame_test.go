package blame

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRanks(t *testing.T) {
	assert.Empty(t, Ranks(nil))
	assert.Equal(t, "rank 3", Ranks([]int{3}))
	assert.Equal(t, "rank 1, rank 4 and rank 5", Ranks([]int{1, 4, 5}))
	assert.Regexp(t, `^(rank 0, ){7}rank 0 and 12 more$`, Ranks(make([]int, 20)))
}

func TestTextIsOneHarmlessLine(t *testing.T) {
	assert.Equal(t, "a [2J b ?", Text("a\x1b[2J\nb \xff"))
	assert.Equal(t, "rank 1 (x y)", Rank(1, "x\ry"))
	assert.Len(t, Text(strings.Repeat("x", 1<<20)), maxText)
}
