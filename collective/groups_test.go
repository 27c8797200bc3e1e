package collective

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/testkit/devicetest"
	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/stubhost"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/transport"
)

// newGroup is newRig among the members alone, with host calls. It returns nil on any other rank.
func newGroup(r *ranktest.Rank, t *transport.MultiPeerTransport, o Options, members ...int) *rig {
	r.Helper()
	team, err := t.World().Subset(members)
	require.NoError(r, err)
	if team == nil {
		return nil
	}
	g := &rig{Rank: r, t: t}
	o.Blocks = 2
	g.Communicator, err = New(r.Ctx, team, o)
	require.NoError(r, err)
	g.stream, err = t.Device().NewStream()
	require.NoError(r, err)
	g.data, err = g.Team().NewWindow(r.Ctx, 1<<20)
	require.NoError(r, err)
	require.NoError(r, g.Team().EnableCalls(r.Ctx))
	return g
}

func (g *rig) next() int { return (g.team.Rank() + 1) % g.team.Size() }
func (g *rig) prev() int { return (g.team.Rank() + g.team.Size() - 1) % g.team.Size() }

func (g *rig) sum(size int) { g.try(trial{call: allReduce, bytes: size, inPlace: true}) }

// Allocating on a GPU can wait for the kernels of other ranks in the process, so these ranks are processes there.
func TestGroupsComeAndGoWhileAnotherRankIsInAKernel(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 4, GPU: "0", Mode: ranktest.Processes}, func(r *ranktest.Rank) {
		tr := r.Transport()
		require.NoError(r, tr.EnableCalls(r.Ctx))
		if r.Rank == 0 {
			require.NoError(r, tr.World().Do(r.Ctx, transport.Wait{Peer: 3, Value: 1}))
			return
		}
		var groups []*rig
		for _, members := range [][]int{{2, 1}, {1, 3}, {3, 1, 2}, {2, 3}} {
			if g := newGroup(r, tr, Options{}, members...); g != nil {
				groups = append(groups, g)
			}
		}
		for _, g := range groups {
			g.sum(100 << 10)
			e, err := NewExperts(r.Ctx, g.Communicator, ExpertOptions{Experts: 4, TopK: 1, Hidden: 8, Tokens: 2})
			require.NoError(r, err)
			require.NoError(r, e.Close(r.Ctx))
		}
		for _, g := range slices.Backward(groups) {
			require.NoError(r, errors.Join(g.Close(r.Ctx), g.data.Free(r.Ctx)))
			require.ErrorIs(r, g.Team().Do(r.Ctx, transport.Barrier{}), transport.ErrSpaceClosed)
		}
		require.Zero(r, tr.Spaces())
		if r.Rank == 3 {
			require.NoError(r, tr.World().Do(r.Ctx, transport.Signal{Peer: 0, Value: 1}))
		}
	})
}

func TestTwoLibrariesNeedNoAgreement(t *testing.T) {
	ranktest.NoLeaksWithoutGPU(t)
	onEach(t, []string{"aaa", "aab"}, func(r *ranktest.Rank) {
		tr := r.Transport()
		var libraries [2]*rig
		var making sync.WaitGroup
		for _, i := range [][]int{{0, 1}, {1, 0}}[r.Rank%2] {
			making.Go(func() {
				libraries[i] = newGroup(r, tr, Options{Name: fmt.Sprint("library ", i), Channels: 1 + i}, 0, 1, 2)
			})
		}
		making.Wait()
		g := libraries[0]
		shared, err := tr.NewWindow(r.Ctx, 1<<20)
		require.NoError(r, err)
		require.NoError(r, tr.Barrier(r.Ctx))

		// All three teams use channel 0, signal 0 and barrier 0, and the receivers take them in the other order.
		teams, size := []*transport.Team{tr.World(), libraries[0].Team(), libraries[1].Team()}, 20<<10
		for i, team := range teams {
			require.Equal(r, []int{tr.Channels(), 1, 2}[i], team.Channels())
			g.write(i*size, bytes.Repeat([]byte{byte(10*r.Rank + i)}, size))
			require.NoError(r, team.Do(r.Ctx,
				transport.Put{Peer: g.next(), Dst: shared, DstOffset: 8 * i, Src: g.data, SrcOffset: i * size, Bytes: 8},
				transport.Send{Peer: g.next(), Buffer: g.at(i * size).ptr(), Bytes: size},
				transport.Signal{Peer: g.next(), Value: uint64(100 + i)}))
		}
		for i, team := range slices.Backward(teams) {
			require.NoError(r, team.Do(r.Ctx,
				transport.Wait{Peer: g.prev(), Compare: transport.EQ, Value: uint64(100 + i)},
				transport.Recv{Peer: g.prev(), Buffer: g.at(0).ptr(), Bytes: size},
				transport.Barrier{}))
			want, put := bytes.Repeat([]byte{byte(10*g.prev() + i)}, size), make([]byte, 8)
			require.NoError(r, tr.Device().Read(put, shared.Ptr().Add(8*i)))
			require.Equal(r, want[:8], put)
			requireSame(r.T, want, g.read(0, size), i)
		}
		err = teams[1].Do(r.Ctx, transport.Signal{Slot: 16})
		require.ErrorContains(r, err, "there is no signal 16: use 0 to 15")

		// A team that is made of the communicator's has that one's counters.
		backwards, err := teams[2].Strided(2, -1, 3)
		require.NoError(r, err)
		require.NoError(r, backwards.Do(r.Ctx, transport.Wait{Peer: 2 - g.prev(), Compare: transport.EQ, Value: 102}))
		require.NoError(r, tr.Barrier(r.Ctx))
	})
}

func TestNewWithoutAMemberFailsInTimeAndLeavesTheTransportWorking(t *testing.T) {
	ranktest.Run(t, onHosts("aaa"), func(r *ranktest.Rank) {
		tr := r.Transport()
		team, err := tr.World().Subset([]int{0, 2})
		require.NoError(r, err)
		if r.Rank == 0 {
			ctx, cancel := context.WithTimeout(r.Ctx, 50*time.Millisecond)
			defer cancel()
			_, err = New(ctx, team, Options{})
			require.ErrorIs(r, err, context.DeadlineExceeded)
		}
		if r.Barrier(); r.Rank == 2 {
			_, err = New(r.Ctx, team, Options{})
			require.ErrorIs(r, err, context.DeadlineExceeded)
		}
		if g := newGroup(r, tr, Options{}, 0, 2); g != nil {
			g.sum(64)
		}
		require.NoError(r, tr.Barrier(r.Ctx))
	})
}

// makeMany makes a hundred communicators of three kinds of teams, or fewer with -short, and returns those of this rank.
func makeMany(r *ranktest.Rank, t *transport.MultiPeerTransport) (made []*Communicator) {
	for i := range map[bool]int{true: 18, false: 100}[testing.Short()] {
		team, err := t.World().Subset([][]int{{0, 1, 2}, {2, 0}, {0, 1}}[i%3])
		require.NoError(r, err)
		if team != nil {
			c, err := New(r.Ctx, team, Options{})
			require.NoError(r, err)
			made = append(made, c)
		}
	}
	return made
}

func TestAHundredGroupsTakeNoDescriptorsOrGoroutines(t *testing.T) {
	ranktest.NoLeaks(t)
	job := onHosts("aab")
	job.Device, job.Timeout = device.Host, 5*time.Minute
	ranktest.Run(t, job, func(r *ranktest.Rank) {
		g := newRig(r, r.Transport().World(), 4096)
		g.sum(64) // the pairs over the network are now connected
		descriptors := func() int {
			return len(slices.DeleteFunc(ranktest.Holdings(r.T), func(held string) bool { return !strings.HasPrefix(held, "descriptor") }))
		}
		r.Barrier()
		goroutinesBefore, descriptorsBefore := runtime.NumGoroutine(), descriptors()
		r.Barrier()
		made := makeMany(r, g.t)
		for _, g.Communicator = range made {
			g.sum(64)
		}
		// All three ranks are in this process. Each segment of their heaps has a descriptor, and their sizes double.
		if r.Barrier(); r.Rank == 0 {
			assert.EventuallyWithT(r, func(c *assert.CollectT) {
				assert.LessOrEqual(c, runtime.NumGoroutine(), goroutinesBefore+6)
				assert.LessOrEqual(c, descriptors(), descriptorsBefore+30)
			}, 20*time.Second, 10*time.Millisecond)
			r.Logf("the three ranks have %d more goroutines and %d more descriptors", runtime.NumGoroutine()-goroutinesBefore, descriptors()-descriptorsBefore)
		}
		r.Barrier()
		for _, c := range made {
			require.NoError(r, c.Close(r.Ctx))
		}
		require.Equal(r, 1, g.t.Spaces())
	})
}

func TestAHundredGroupsOnGPUsShareTheirCodeAndTakeLittleMemory(t *testing.T) {
	testenv.FullRunOnly(t)
	cluster := stub.Start(t, stub.HGX(1))
	host := stubhost.New(t, cluster.Hosts[0])
	var processes [3]*stub.Process
	var configs [3]transport.Config
	for rank := range configs {
		processes[rank] = cluster.Process(0)
		configs[rank] = transport.Config{Channels: 1, Device: devicetest.Stub(t, processes[rank], device.Options{LocalRank: rank})}
	}
	job := ranktest.Job{Ranks: 3, Timeout: 5 * time.Minute, Config: func(rank int) transport.Config { return configs[rank] }}
	ranktest.Run(t, job, func(r *ranktest.Rank) {
		r.Machine = host
		tr := r.Transport()
		loads := func() int {
			return len(slices.DeleteFunc(processes[r.Rank].Calls(), func(call string) bool { return !strings.HasPrefix(call, "cuModuleLoad") }))
		}
		before, workspaces := loads(), 0
		made := makeMany(r, tr)
		for _, c := range made {
			workspaces += c.window.Size()
		}
		r.Logf("%d communicators have %d MiB of workspaces", len(made), workspaces>>20)
		assert.Equal(r, before+2, loads())
		assert.Equal(r, []int{defaultBlocks, narrowBlocks}, []int{made[0].Lanes(), made[len(made)-1].Lanes()})
		assert.Less(r, workspaces, 640<<20)

		// These frees would wait for every kernel of the process, also those of ranks that are no members.
		called := len(processes[r.Rank].Calls())
		require.NoError(r, made[0].Close(r.Ctx))
		for _, call := range processes[r.Rank].Calls()[called:] {
			assert.NotRegexp(r, "^cuMemFree", call)
		}
	})
}

func BenchmarkNewAndClose(b *testing.B) {
	const ranks = 8
	transports := make([]*transport.MultiPeerTransport, ranks)
	each := func(f func(rank int) error) {
		require.NoError(b, errors.Join(jobtest.Each([]int{0, 1, 2, 3, 4, 5, 6, 7}, f)...))
	}
	boots := bootstrap.InProcess(ranks)
	each(func(rank int) (err error) {
		if transports[rank], err = transport.New(b.Context(), boots[rank], transport.Config{DeviceKind: device.Host}); err != nil {
			return err
		}
		return transports[rank].Exchange(b.Context())
	})
	defer each(func(rank int) error { return errors.Join(transports[rank].Close(), boots[rank].Close()) })
	for _, members := range []int{2, ranks} {
		b.Run(fmt.Sprint(members, " members"), func(b *testing.B) {
			for b.Loop() {
				each(func(rank int) error {
					team, err := transports[rank].World().Strided(0, 1, members)
					if team == nil {
						return err
					}
					defer team.Free()
					c, err := New(b.Context(), team, Options{})
					if err != nil {
						return err
					}
					return c.Close(b.Context())
				})
			}
		})
	}
}
