package bench

import (
	"math/rand/v2"
	"slices"
	"structs"
)

// The layer has the shape of DeepSeek-V3's.
const (
	moeExperts = 256
	moeTopK    = 8
	moeHidden  = 7168

	tokenBytes = 2 * moeHidden
	tokenWords = tokenBytes / wordBytes

	scaledValues     = 128
	float8TokenBytes = moeHidden + 4*moeHidden/scaledValues

	maxWeight = 4 // a token's weights add up to 32 at most, which keeps its sums exact
)

// A multiple is multipeer::builtin::Multiple: what a row should hold.
type multiple struct {
	_            structs.HostLayout
	Token, Times uint32
}

// A batch is one rank's view of all ranks' tokens, which are numbered by rank and choose their experts at
// random. It is worked out serially, and is the same in every run.
type batch struct {
	// The choices of the rank's own tokens, and the result of a combine.
	ids     []int64
	weights []float32
	sums    []multiple

	// What a dispatch should leave on the rank.
	received      []multiple
	offsets, rows []uint32

	capacity   int // the largest number of assignments that any rank gets
	deliveries int // how often a token is sent to a rank, in the whole job
	crossings  int // and to another domain
}

func newBatch(rank int, domains [][]int, tokens int) *batch {
	ranks := len(slices.Concat(domains...))
	b, random := &batch{offsets: []uint32{0}}, rand.New(rand.NewPCG(0, 0))
	each := (moeExperts + ranks - 1) / ranks
	loads, byExpert := make([]int, ranks), make([][]uint32, each)
	var experts, owners []int
	for token := range uint32(ranks * tokens) {
		own, sum := int(token)/tokens == rank, 0
		for experts, owners = experts[:0], owners[:0]; len(experts) < moeTopK; {
			expert, weight := random.IntN(moeExperts), 1+random.IntN(maxWeight)
			if slices.Contains(experts, expert) {
				continue
			}
			owner := expert / each
			experts, sum = append(experts, expert), sum+weight
			loads[owner]++
			if !slices.Contains(owners, owner) {
				owners = append(owners, owner)
			}
			if owner == rank {
				byExpert[expert%each] = append(byExpert[expert%each], uint32(len(b.received)))
			}
			if own {
				b.ids, b.weights = append(b.ids, int64(expert)), append(b.weights, float32(weight))
			}
		}
		if slices.Contains(owners, rank) {
			b.received = append(b.received, multiple{Token: token, Times: 1})
		}
		if own {
			b.sums = append(b.sums, multiple{Token: token, Times: uint32(sum)})
		}
		b.deliveries += len(owners)
		for _, members := range domains {
			if !slices.Contains(members, int(token)/tokens) && slices.ContainsFunc(owners, func(owner int) bool { return slices.Contains(members, owner) }) {
				b.crossings++
			}
		}
	}
	for _, rows := range byExpert {
		b.rows = append(b.rows, rows...)
		b.offsets = append(b.offsets, uint32(len(b.rows)))
	}
	b.capacity = slices.Max(loads)
	return b
}
