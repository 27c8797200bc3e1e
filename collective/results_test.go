package collective

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

var (
	allCalls = []call{broadcast, gather, scatter, reduce, allGather, allToAll, allReduce, reduceScatter}
	allTypes = []Type{Float64, Int8, Uint32, Uint64, Float8E5M2, Float32, Float16, Int32, Uint8, Float8E4M3, BFloat16, Int64}
)

// longestPiece is the most that draw gives.
const longestPiece = 100 << 10

func roomFor(members, piece int) int { return 2*members*piece + 1024 }

// draw makes up a trial with pieces of least to most bytes. Half of them are aligned to 16 bytes.
func draw(random *rand.Rand, kind call, members, least, most int) trial {
	tr := trial{
		call: kind, t: allTypes[random.IntN(len(allTypes))], root: random.IntN(members), inPlace: random.IntN(2) == 0, seed: random.Uint64(),
	}
	tr.op = Op(random.IntN(int(lastOp(tr.t)) + 1))
	return tr.placed(random, members, least, most)
}

func lastOp(t Type) Op {
	if isFloat(t) {
		return Avg
	}
	return Xor
}

func (tr trial) placed(random *rand.Rand, members, least, most int) trial {
	unit := 1
	if random.IntN(2) == 0 {
		unit = 16
	} else if tr.reduces() {
		unit = tr.t.Size()
	}
	up := func(n int) int { return (n + unit - 1) / unit * unit }
	tr.bytes = up(least + random.IntN(most-least+1))
	tr.src = up(random.IntN(64))
	tr.dst = up(tr.src + members*tr.bytes + random.IntN(64))
	return tr
}

// sweep tries the calls, in place and not, with one block and several, in each algorithm.
func (g *rig) sweep(calls []call) {
	const small = maxSmallBytes
	members := g.team.Size()
	random := rand.New(rand.NewPCG(uint64(members), uint64(g.arg.Domains)))
	for _, kind := range calls {
		for i, sizes := range [][2]int{{0, 0}, {1, 40}, {200, 3000}, {small + 1, 3 * small}, {3*small + 1, 3*small + 256}, {96 << 10, longestPiece}} {
			odd := (i+int(kind))%2 == 1 // so that a sample alternates
			for _, inPlace := range sampleOf(1, odd, !odd) {
				tr := draw(random, kind, members, sizes[0], sizes[1])
				tr.inPlace = inPlace
				g.try(tr)
			}
		}
	}
}

func TestEveryCallOnAnyDomains(t *testing.T) {
	for _, hosts := range sampleOf(2, "a", "aa", "aaaaa", "ab", "abc", "abcde", "abbbc", "abaab", "aaa", "aba") {
		onEach(t, []string{hosts}, func(r *ranktest.Rank) {
			g := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece))
			g.sweep(allCalls)
			g.leaveWindow()
			g.sweep(sampleOf(3, allCalls...))
		})
	}
}

// The model would not choose most of these, but another machine's might.
func TestEveryAlgorithmAtTheEdgesOfItsRange(t *testing.T) {
	onEach(t, []string{"abcabcd", "abcdef", "aaaaa"}, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece))
		most := map[algorithm]int{oneStep: maxSmallBytes, twoSteps: min(maxSmallBytes/2*r.Size, longestPiece), large: longestPiece}
		for a := oneStep; a <= large; a++ {
			for _, bytes := range []int{0, 4, 4*r.Size - 4, 132, most[a] - 4, most[a]} {
				tr := trial{call: allReduce, t: Int32, bytes: bytes, dst: 4, inPlace: true, seed: uint64(bytes)}
				check, work := g.arm(tr), &task{Call: allReduce, Bytes: bytes, Count: bytes / 4, Root: noRoot}
				require.NoError(r, g.setReduction(work, Int32, Sum))
				g.wait(g.queueAs(work, g.at(4), g.at(4), choice{a, 1, most[a], false}))
				check()
			}
		}
	})
}

func TestALargeReduceByTheRootAloneAndThroughTheStages(t *testing.T) {
	onEach(t, []string{"aaaaa"}, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece))
		for a, want := range []method{staged, direct} {
			tr := trial{call: reduce, t: Int32, bytes: longestPiece - 4, dst: 4, root: 3, inPlace: true, seed: uint64(a)}
			check, work, dst := g.arm(tr), &task{Call: reduce, Bytes: tr.bytes, Count: tr.bytes / 4, Root: 3}, Place{}
			if r.Rank == 3 {
				dst = g.at(4)
			}
			require.NoError(r, g.setReduction(work, Int32, Sum))
			work.Algorithm = large + algorithm(a)
			g.wait(g.queueAs(work, dst, g.at(4), choice{work.Algorithm, 1, longestPiece, false}))
			check()
			require.Equal(r, want, g.methodOf(work, dst, g.at(4)))
		}
	})
}

// Each size of team has code of its own, and a small stage or message makes for many rounds.
func TestTheQuickKernels(t *testing.T) {
	for _, hosts := range sampleOf(2, "aa", "aaaaa", "ab", "aaa", "abcd", "aaaaaaaa", "abc", "aaaa") {
		onEach(t, []string{hosts}, func(r *ranktest.Rank) {
			const longest = 400 << 10
			g := newRigWith(r, r.Transport().World(), roomFor(r.Size, longest), Options{Blocks: 1 + r.Size%2})
			g.sweepQuick(longest)
			g.leaveWindow()
			g.sweepQuick(longest)
		})
	}
}

func (g *rig) sweepQuick(longest int) {
	members := g.team.Size()
	random := rand.New(rand.NewPCG(uint64(members), 9))
	for _, kind := range []call{allReduce, reduceScatter, allGather, allToAll} {
		for _, sizes := range [][2]int{{0, 0}, {1, 3000}, {40 << 10, 50 << 10}, {longest - 1000, longest - 16}} {
			tr := trial{call: kind, inPlace: random.IntN(2) == 0, seed: random.Uint64()}
			tr.t, tr.op = Type(random.IntN(3)), []Op{Sum, Avg}[random.IntN(2)]
			g.try(tr.placed(random, members, sizes[0], sizes[1]))
			work := task{Call: kind, Bytes: sizes[0], Type: uint16(tr.t), Op: tr.op}
			require.True(g.Rank, g.choose(&work).quick)
		}
	}
}

// On a GPU a block has many threads, which must agree on every step and share every copy.
func TestBlocksOfManyThreadsOnTheHost(t *testing.T) {
	for _, hosts := range sampleOf(1, "aaa", "abc", "aab") {
		t.Run(hosts, func(t *testing.T) {
			job := onHosts(hosts)
			job.Device = device.Host
			ranktest.Run(t, job, func(r *ranktest.Rank) {
				g := newRig(r, r.Transport().World(), max(roomFor(r.Size, longestPiece), varyingRoom, mailRoom))
				g.kernels.threads = 96
				g.sweep(sampleOf(2, allCalls...))
				g.vary(randomMatrix(r.Size, 1), devicehandle.OK, func() error {
					return g.AllToAllV(g.stream, g.at(outputAt), g.at(inputAt), g.counts(outputRoom))
				})
				g.trySized(1, 30_000)
				g.tryMessages(randomMail(r.Size, 12, 1))
				if g.kernels.threads = 256; g.model.quick {
					g.sweepQuick(longestPiece)
				}
			})
		})
	}
}

func TestLargeTeams(t *testing.T) {
	testenv.FullRunOnly(t)
	for name, hosts := range map[string]string{"72 in one domain": strings.Repeat("a", 72), "9 domains of 8": strings.Repeat("abcdefghi", 8)} {
		t.Run(name, func(t *testing.T) {
			job := onHosts(hosts)
			job.Device, job.Timeout = device.Host, 10*time.Minute
			job.Config = func(rank int) transport.Config {
				return transport.Config{Channels: 1, StagingBytes: 16 << 10, Topology: topology.Settings{HostID: "host-" + hosts[rank:rank+1]}}
			}
			ranktest.Run(t, job, func(r *ranktest.Rank) {
				g, random := newRigWith(r, r.Transport().World(), roomFor(r.Size, 4096), Options{Blocks: 1}), rand.New(rand.NewPCG(7, 2))
				for _, kind := range allCalls {
					tr := trial{call: kind, t: Float32, root: 41, inPlace: true, seed: random.Uint64()}
					g.try(tr.placed(random, r.Size, 3000, 4000))
					if kind == allReduce || kind == allGather {
						g.try(tr.placed(random, r.Size, 1, 200))
					}
				}
				g.try(trial{call: allReduce, t: Float32, op: Avg, bytes: 200_000, inPlace: true})
			})
		})
	}
}

func TestRanksAsProcesses(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Mode: ranktest.Processes, Paths: ranktest.Mixed}, func(r *ranktest.Rank) {
		g, random := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece)), rand.New(rand.NewPCG(1, 2))
		for _, kind := range allCalls {
			g.try(draw(random, kind, r.Size, 1, longestPiece))
		}
	})
}

// In a ring, neighbours are mapped although they are in different domains.
func TestMappedPairsAcrossDomains(t *testing.T) {
	ring := ranktest.Job{Ranks: 4, Mode: ranktest.Goroutines, Paths: ranktest.Mapped, Config: func(rank int) transport.Config {
		return transport.Config{Topology: topology.Settings{NVLRanks: []int{rank, (rank + 1) % 4, (rank + 3) % 4}}}
	}}
	ranktest.Everywhere(t, ring, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece))
		require.Greater(r, len(g.team.Domains()), 1)
		g.sweep(allCalls)
	})
}

func TestMoreMembersThanOneBatchOfPackets(t *testing.T) {
	onEach(t, []string{"aaaaaaaaaaa"}, func(r *ranktest.Rank) {
		g, random := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece)), rand.New(rand.NewPCG(3, 4))
		small := int(g.arg.SmallBytes)
		for _, kind := range sampleOf(1, allCalls...) {
			g.try(draw(random, kind, r.Size, small-100, small))
			g.try(draw(random, kind, r.Size, 3*small+1, 4*small))
		}
	})
}

func TestEveryTypeAndOp(t *testing.T) {
	onEach(t, []string{"aaa", "aab"}, func(r *ranktest.Rank) {
		g, random := newRig(r, r.Transport().World(), roomFor(r.Size, longestPiece)), rand.New(rand.NewPCG(5, 6))
		for _, element := range sampleOf(3, allTypes...) {
			for op := range lastOp(element) + 1 {
				for _, kind := range []call{allReduce, reduceScatter} {
					tr := trial{call: kind, t: element, op: op, seed: random.Uint64()}
					g.try(tr.placed(random, r.Size, 500, 1000))
					g.try(tr.placed(random, r.Size, 49<<10, 50<<10))
				}
			}
		}
	})
}

func TestCallsLongerThanTheStage(t *testing.T) {
	const piece = 6*leastStageBytes + 8
	onEach(t, []string{"aaa", "aba"}, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), roomFor(r.Size, piece))
		g.try(trial{call: allToAll, bytes: piece, inPlace: true, seed: 1})
		g.try(trial{call: reduceScatter, t: Int64, bytes: piece, inPlace: true, seed: 2})
		g.try(trial{call: allReduce, t: Int64, bytes: 2 * piece, inPlace: true, seed: 3})
		g.leaveWindow()
		for _, kind := range sampleOf(1, allCalls...) {
			g.try(trial{call: kind, t: Int64, op: Avg, bytes: piece, root: 1, inPlace: true, seed: 4})
		}
	})
}

func TestTeamsOfASplitWorkSideBySide(t *testing.T) {
	onEach(t, []string{"aaabbb"}, func(r *ranktest.Rank) {
		// Ranks 4, 2 and 0 span both hosts, 5 and 3 are on one, and 1 is alone.
		team, err := r.Transport().World().Split(r.Ctx, []int{0, 1, 0, 2, 0, 2}[r.Rank], -r.Rank)
		require.NoError(r, err)
		newRig(r, team, roomFor(3, longestPiece)).sweep(sampleOf(1, allCalls...))
	})
}

func TestRoundedSumsHaveTheSameBitsOnAllRanksAndRuns(t *testing.T) {
	onEach(t, []string{"aaaa", "abab"}, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), 1<<20)
		for _, count := range []int{1001, 30_001} {
			g.sumTwice(Float32, count, 0x1p-24)
			g.sumTwice(Float16, count, 0x1p-11)
			g.sumTwice(BFloat16, count, 0x1p-8)
		}
	})
}

// sumTwice sums numbers of many magnitudes. Each addition may be off by `roundoff` of their sizes.
func (g *rig) sumTwice(t Type, count int, roundoff float64) {
	const distinct = 1001
	var mine []byte
	sums, bounds := make([]float64, distinct), make([]float64, distinct)
	for member := range g.Size {
		random := rand.New(rand.NewPCG(7, uint64(member)))
		for i := range distinct {
			element := floatBytes(t, math.Ldexp(random.NormFloat64(), random.IntN(10)))
			sums[i] += readFloat(t, element)
			bounds[i] += math.Abs(readFloat(t, element)) * roundoff * float64(g.Size-1)
			if member == g.Rank.Rank {
				mine = append(mine, element...)
			}
		}
	}
	mine = slices.Repeat(mine, count/distinct+1)[:count*t.Size()]
	var runs [2][]byte
	for i := range runs {
		g.write(0, mine)
		g.wait(g.AllReduce(g.stream, g.at(0), g.at(0), count, t, Sum))
		runs[i] = g.read(0, len(mine))
	}
	all, err := g.t.AllGather(g.Ctx, runs[0])
	require.NoError(g, err)
	for _, theirs := range all {
		requireSame(g.T, theirs, runs[1], t)
	}
	worst := 0.0
	for i := range count {
		worst = max(worst, math.Abs(readFloat(t, runs[1][i*t.Size():])-sums[i%distinct])/bounds[i%distinct])
	}
	assert.LessOrEqual(g, worst, 1.0, t)
	assert.Positive(g, worst, "%v: the sums were meant to round", t)
}

func TestAnAverageOfTheLargestNumbersDoesNotOverflow(t *testing.T) {
	onEach(t, []string{"aaaa", "abcdefgh", "abab"}, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), 1<<17)
		for _, c := range []struct {
			Type
			bits uint64
		}{
			{Float64, math.Float64bits(0x1.8p1023)}, {Float16, 0x7bff}, {BFloat16, 0x7f7f}, {Float8E4M3, 0x7e}, {Float8E5M2, 0xfb},
			{Int8, 0x80}, {Uint8, 0xff}, {Int64, 1 << 63}, {Uint64, math.MaxUint64},
		} {
			for _, bytes := range []int{8, 1 << 17} {
				all := slices.Repeat(appendBits(nil, c.Type, c.bits), bytes/c.Size())
				g.write(0, all)
				g.wait(g.AllReduce(g.stream, g.at(0), g.at(0), bytes/c.Size(), c.Type, Avg))
				requireSame(g.T, all, g.read(0, bytes), c)
			}
		}
	})
}

// Each member has a scale of its own. That of odd members is on the device, and changes before each replay.
func TestScaledSums(t *testing.T) {
	const longest, scaleAt = 300 << 10, 0
	scaleOf := func(member, replay int) float64 { return float64(member - 1 + member%2*replay) }
	onEach(t, []string{"aaa", "aab"}, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), 16+r.Size*longest)
		scale := Scale{Value: scaleOf(r.Rank, 0)}
		if r.Rank%2 == 1 {
			scale = Scale{At: g.at(scaleAt).ptr()}
		}
		for _, tr := range []trial{
			{call: allReduce, t: Float32, bytes: longest}, {call: reduceScatter, t: Int32, bytes: longest},
			{call: reduce, t: Float16, bytes: 10, root: 2}, {call: allReduce, t: Int8},
		} {
			tr.dst, tr.inPlace = 16, true
			scaled := tr
			scaled.op = g.NewScaledSum(scale)
			graph := g.capture(func() error { return g.start(scaled) })
			g.FreeOp(scaled.op)
			require.ErrorContains(r, g.start(scaled), "the operation has been freed")
			for replay := range 2 {
				dst, src := tr.offsets(r.Rank)
				g.write(scaleAt, numberBytes(tr.t, scaleOf(r.Rank, replay)))
				g.write(src, tr.input(r.Rank, r.Size))
				g.wait(g.stream.Replay(graph))
				var products [][]byte
				for member := range r.Size {
					factors := slices.Repeat(numberBytes(tr.t, scaleOf(member, replay)), period)
					products = append(products, reduceSerially(tr.t, Prod, [][]byte{tr.pattern(member), factors}))
				}
				if want := stretch(reduceSerially(tr.t, Sum, products), dst-src, tr.bytes); tr.call != reduce || r.Rank == tr.root {
					requireSame(g.T, want, g.read(dst, tr.bytes), tr)
				}
			}
			r.Barrier()
		}
	})
}

func numberBytes(t Type, x float64) []byte {
	if isFloat(t) {
		return floatBytes(t, x)
	}
	return appendBits(nil, t, uint64(int64(x)))
}
