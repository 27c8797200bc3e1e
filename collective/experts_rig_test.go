package collective

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/transport"
)

// A tokenBatch is one rank's input. Its values are so small that no sum of them rounds.
type tokenBatch struct {
	rows    [][]float32
	ids     []int64
	weights []float32
}

// A router gives choice k of a token.
type router func(random *rand.Rand, experts, k int) int64

var routers = map[string]router{
	"any": func(random *rand.Rand, experts, _ int) int64 {
		return random.Int64N(int64(experts)+2)%int64(experts+1) - 1
	},
	"all masked": func(*rand.Rand, int, int) int64 { return -1 },
	"one expert": func(_ *rand.Rand, experts, k int) int64 {
		if k > 0 {
			return -1
		}
		return int64(experts - 1)
	},
}

// newBatches returns every rank's. The first is full, and the second is empty for even seeds.
func newBatches(o ExpertOptions, ranks int, seed uint64, choose router) []tokenBatch {
	random, batches := rand.New(rand.NewPCG(seed, 1)), make([]tokenBatch, ranks)
	for rank := range batches {
		b, count := &batches[rank], random.IntN(o.Tokens+1)
		if rank == 0 || (rank == 1 && seed%2 == 0) {
			count = o.Tokens * (1 - rank)
		}
		for range count {
			row := make([]float32, o.Hidden)
			for i := range row {
				reach := 4 - (i/scaledValues+len(b.rows))%5 // so that scales differ
				row[i] = float32(random.IntN(2*reach+1) - reach)
			}
			b.rows = append(b.rows, row)
			for k := range o.TopK {
				b.ids, b.weights = append(b.ids, choose(random, o.Experts, k)), append(b.weights, float32(random.IntN(5)-2)/4)
			}
		}
	}
	return batches
}

func toBF16(rows ...[]float32) []byte {
	var bits []uint16
	for _, x := range slices.Concat(rows...) {
		bits = append(bits, uint16(math.Float32bits(x+0)>>16))
	}
	return layout.Bytes(bits...)
}

// applyExpert is what an expert computes.
func applyExpert(expert int, row []float32) []float32 {
	result := make([]float32, len(row))
	for i, x := range row {
		result[i] = x + float32(expert%7)
	}
	return result
}

// toFloat8 casts rows as a dispatch should.
func toFloat8(rows ...[]float32) (values []byte, scales []float32) {
	codes := map[float32]byte{}
	for group := range slices.Chunk(slices.Concat(rows...), scaledValues) {
		largest := max(slices.Max(group), -slices.Min(group), 1e-4)
		for _, x := range group {
			x *= 448 / largest
			if _, known := codes[x]; !known {
				codes[x] = byte(smallFloats[Float8E4M3].encode(float64(x)))
			}
			values = append(values, codes[x])
		}
		scales = append(scales, largest/448)
	}
	return values, scales
}

// An arrival is what a rank should hold after a dispatch, worked out serially.
type arrival struct {
	tokens                int
	received, outputs     [][]float32
	offsets, counts, rows []uint32
	weights               []float32
	origins               []Origin
}

func arrivalAt(o ExpertOptions, batches []tokenBatch, rank int) (a arrival) {
	each := ceil(o.Experts, len(batches))
	byExpert, rowOf := make([][]Origin, each), map[[2]int32]int{}
	var distinct [][]float32
	for source, b := range batches {
		for i, id := range b.ids {
			if id < 0 || int(id)/each != rank {
				continue
			}
			from := Origin{Rank: int32(source), Token: int32(i / o.TopK), Choice: int32(i % o.TopK), Expert: int32(int(id) % each)}
			byExpert[from.Expert] = append(byExpert[from.Expert], from)
			if _, has := rowOf[[2]int32{from.Rank, from.Token}]; !has {
				rowOf[[2]int32{from.Rank, from.Token}], distinct = len(distinct), append(distinct, b.rows[from.Token])
			}
		}
	}
	a.offsets, a.tokens = []uint32{0}, len(distinct)
	for i, origins := range byExpert {
		a.counts = append(a.counts, uint32(len(origins)))
		for len(origins)%max(o.Alignment, 1) != 0 {
			origins = append(origins, Origin{Rank: -1, Token: -1, Choice: -1, Expert: -1})
		}
		for _, from := range origins {
			at, row, weight := len(a.rows), make([]float32, o.Hidden), float32(0)
			if from.Rank >= 0 {
				row, weight = batches[from.Rank].rows[from.Token], batches[from.Rank].weights[int(from.Token)*o.TopK+int(from.Choice)]
			}
			if !o.Grouped {
				at = rowOf[[2]int32{from.Rank, from.Token}]
			}
			a.rows, a.weights, a.origins = append(a.rows, uint32(at)), append(a.weights, weight), append(a.origins, from)
			a.received, a.outputs = append(a.received, row), append(a.outputs, applyExpert(rank*each+i, row))
		}
		a.offsets = append(a.offsets, uint32(len(a.rows)))
	}
	if !o.Grouped {
		a.received = distinct
	}
	return a
}

func (b *tokenBatch) combined(o ExpertOptions) (sums [][]float32) {
	for token, row := range b.rows {
		sum := make([]float32, o.Hidden)
		for i := token * o.TopK; i < (token+1)*o.TopK; i++ {
			if b.ids[i] < 0 {
				continue
			}
			for h, x := range applyExpert(int(b.ids[i]), row) {
				sum[h] += b.weights[i] * x
			}
		}
		sums = append(sums, sum)
	}
	return sums
}

// An expertRig is one rank of a layer.
type expertRig struct {
	*ranktest.Rank
	o                  ExpertOptions
	t                  *transport.MultiPeerTransport
	dev                *device.Device
	stream             *device.Stream
	comm               *Communicator
	experts            *Experts
	tokens             Place
	ids, weights, sums device.Ptr
	scales, handles    device.Ptr // there is room for two handles
	batch              *ExpertBatch
	graph              *device.Graph
}

func newExpertRig(r *ranktest.Rank, o ExpertOptions) *expertRig {
	t := r.Transport()
	g := &expertRig{Rank: r, o: o, t: t, dev: t.Device()}
	alloc := func(bytes int) device.Ptr {
		buffer, err := g.dev.Alloc(bytes)
		require.NoError(r, err)
		return buffer.Ptr()
	}
	var err error
	g.stream, err = g.dev.NewStream()
	require.NoError(r, err)
	g.comm, err = New(r.Ctx, t.World(), Options{Blocks: 3})
	require.NoError(r, err)
	g.experts, err = NewExperts(r.Ctx, g.comm, o)
	require.NoError(r, err)
	g.batch, g.tokens.Offset = g.experts.ExpertBatch, 48
	g.tokens.Window, err = t.NewWindow(r.Ctx, 48+2*o.Tokens*o.Hidden)
	require.NoError(r, err)
	g.ids, g.weights, g.sums = alloc(8*o.Tokens*o.TopK), alloc(4*o.Tokens*o.TopK), alloc(2*o.Tokens*o.Hidden)
	g.scales, g.handles = alloc(o.Tokens*o.Hidden), alloc(2*g.experts.HandleBytes())
	r.Barrier() // allocating can wait for the kernels of other ranks in the process
	r.Cleanup(func() {
		if !r.Failed() && t.Err() == nil {
			require.NoError(r, g.experts.Close(r.Ctx))
		}
	})
	return g
}

// handle returns one of the rig's two routing handles.
func (g *expertRig) handle(i int) device.Ptr { return g.handles.Add(i * g.experts.HandleBytes()) }

func (g *expertRig) write(at device.Ptr, data []byte) { require.NoError(g, g.dev.Write(at, data)) }

func (g *expertRig) requireHolds(at device.Ptr, want []byte, what string) {
	g.Helper()
	got := make([]byte, len(want))
	require.NoError(g, g.dev.Read(got, at))
	require.True(g, slices.Equal(want, got), "%s differ", what)
}

func (g *expertRig) load(b *tokenBatch) {
	g.write(g.tokens.Window.Ptr().Add(g.tokens.Offset), toBF16(b.rows...))
	g.write(g.ids, layout.Bytes(b.ids...))
	g.write(g.weights, layout.Bytes(b.weights...))
}

func (g *expertRig) wait(queued error) {
	g.Helper()
	require.NoError(g, queued)
	require.NoError(g, g.stream.Sync(g.Ctx))
}

// given loads a batch, and completes the arguments of its dispatch.
func (g *expertRig) given(b *tokenBatch, t Tokens) Tokens {
	g.load(b)
	if t.Rows, t.Count = g.tokens.ptr(), len(b.rows); !t.Routed {
		t.IDs, t.Weights = g.ids, g.weights
	}
	if t.Format == FP8Tokens {
		values, scales := toFloat8(b.rows...)
		t.Scales = g.scales
		g.write(t.Rows, values)
		g.write(t.Scales, layout.Bytes(scales...))
	}
	return t
}

func (g *expertRig) routing() Routing {
	routing := make([]Routing, 1)
	require.NoError(g, g.dev.Read(layout.Bytes(routing...), g.batch.Routing.Ptr()))
	return routing[0]
}

func (g *expertRig) dispatch(b *tokenBatch) Routing {
	g.load(b)
	g.wait(g.batch.Dispatch(g.stream, g.tokens, len(b.rows), g.ids, g.weights))
	return g.routing()
}

func (g *expertRig) requireArrival(a *arrival, format TokenFormat, what string) {
	g.Helper()
	b, got := g.batch, g.routing()
	require.Equal(g, devicehandle.OK, got.Status, what)
	require.Equal(g, []int{a.tokens, len(a.rows)}, []int{int(got.Received), int(got.Assignments)}, what)
	g.requireHolds(b.Offsets.Ptr(), layout.Bytes(a.offsets...), what+": offsets")
	g.requireHolds(b.Counts.Ptr(), layout.Bytes(a.counts...), what+": counts")
	g.requireHolds(b.Rows.Ptr(), layout.Bytes(a.rows...), what+": rows")
	g.requireHolds(b.Weights.Ptr(), layout.Bytes(a.weights...), what+": weights")
	g.requireHolds(b.Origins.Ptr(), layout.Bytes(a.origins...), what+": origins")
	if format == BF16Tokens {
		g.requireHolds(b.Received.Ptr(), toBF16(a.received...), what+": received tokens")
		return
	}
	values, scales := toFloat8(a.received...)
	for i := range scales {
		if g.o.Grouped && a.origins[i*scaledValues/g.o.Hidden].Rank < 0 {
			scales[i] = 0
		}
	}
	g.requireHolds(b.Received.Ptr(), values, what+": received tokens")
	g.requireHolds(b.Scales.Ptr(), layout.Bytes(scales...), what+": scales")
}

func (g *expertRig) verifyLayer(batches []tokenBatch, format TokenFormat, what string) {
	mine, want := &batches[g.Rank.Rank], arrivalAt(g.o, batches, g.Rank.Rank)
	g.wait(g.batch.DispatchWith(g.stream, g.given(mine, Tokens{Format: format})))
	require.Len(g, mine.rows, int(g.routing().Sent), what)
	g.requireArrival(&want, format, what)

	g.write(g.batch.Outputs.Ptr(), toBF16(want.outputs...))
	g.wait(g.batch.Combine(g.stream, g.sums))
	g.requireHolds(g.sums, toBF16(mine.combined(g.o)...), what+": sums")
}
