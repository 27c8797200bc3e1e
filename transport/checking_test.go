package transport_test

import (
	_ "embed"
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/transport"
)

//go:embed testdata/mistakes.cu
var mistakeKernels string

// checkedWindowBytes is no multiple of 16, and more than a send can buffer.
const checkedWindowBytes = 100_004

func checkedJob() ranktest.Job {
	return ranktest.Job{Ranks: 2, Config: func(int) transport.Config {
		return transport.Config{Check: true, Channels: 4, StagingBytes: 16 << 10}
	}}
}

// A checkRig runs the kernels of mistakes.cu on a transport of its own.
type checkRig struct {
	*ranktest.Rank
	tr      *transport.MultiPeerTransport
	window  *transport.Window
	kernels map[string]*device.Kernel
	stream  *device.Stream
}

func newCheckRig(r *ranktest.Rank) *checkRig {
	testenv.Tool(r, "g++")
	tr, err := transport.New(r.Ctx, r.Boot, r.Config())
	require.NoError(r, err)
	r.Cleanup(func() { _ = tr.Close() }) // it may repeat a finding
	require.NoError(r, tr.Exchange(r.Ctx))
	require.NoError(r, tr.EnableCalls(r.Ctx))
	d := &checkRig{Rank: r, tr: tr, kernels: map[string]*device.Kernel{}}
	module, err := tr.Device().Compile(r.Ctx, device.Source{Name: "mistakes.cu", Text: mistakeKernels})
	require.NoError(r, err)
	for _, found := range regexp.MustCompile(`(?m)^KERNEL\((\w+)`).FindAllStringSubmatch(mistakeKernels, -1) {
		d.kernels[found[1]], err = module.Kernel(found[1]) // now, since on a GPU it can wait for the peer's kernels
		require.NoError(r, err)
	}
	d.stream, err = tr.Device().NewStream()
	require.NoError(r, err)
	d.window = newWindow(r, tr, checkedWindowBytes)
	return d
}

func (d *checkRig) tryLaunch(name string, blocks int, window any, at int) error {
	return d.stream.Launch(d.kernels[name], blocks, 64, d.tr.World(), window, int32(1-d.Rank.Rank), at)
}

// launch does so on rank 0 alone.
func (d *checkRig) launch(name string, blocks int, window any, at int) {
	if d.Rank.Rank == 0 {
		require.NoError(d, d.tryLaunch(name, blocks, window, at))
	}
}

// freed frees a window, and returns what a program may have kept of it.
func (d *checkRig) freed(w *transport.Window) (handle any, address int) {
	handle, address = w.Handle(), int(w.Ptr())
	require.NoError(d, w.Free(d.Ctx))
	newWindow(d.Rank, d.tr, checkedWindowBytes) // which would take its place outside the mode
	return handle, address
}

// storeUnseen stands for a kernel that a framework has launched.
func (d *checkRig) storeUnseen(at int) {
	if d.Rank.Rank == 0 {
		require.NoError(d, d.tr.Device().Write(d.window.Ptr().Add(at), []byte{1}))
	}
}

var mistakes = []struct {
	name, want string
	mappedOnly bool
	make       func(*checkRig)
}{
	{name: "a store behind a window", want: "kernel store_own wrote at offset 100004 of rank 0's part of a window of 100004 bytes, which is outside it",
		make: func(d *checkRig) { d.launch("store_own", 1, d.window, checkedWindowBytes) }},
	{name: "a store before a peer's part", want: "kernel store_peer wrote at offset -1 of rank 1's part", mappedOnly: true,
		make: func(d *checkRig) { d.launch("store_peer", 1, d.window, -1) }},
	{name: "a store in a graph", want: "a graph wrote at offset -4096 of rank 0's part", make: func(d *checkRig) {
		graph, err := d.stream.Capture(func() error { return d.tryLaunch("store_own", 1, d.window, -layout.GapBytes) })
		require.NoError(d, err)
		if d.Rank.Rank == 0 {
			require.NoError(d, d.stream.Replay(graph))
		}
	}},
	{name: "a store before a launch", want: "something wrote at offset 100100 .*, before kernel store_own began", make: func(d *checkRig) {
		d.storeUnseen(100_100)
		d.launch("store_own", 1, d.window, 0)
	}},
	{name: "a store before Free", want: "something wrote at offset -8 .*, before a Free", make: func(d *checkRig) {
		d.storeUnseen(-8)
		require.Error(d, d.window.Free(d.Ctx))
	}},
	{name: "a message past a window", want: "block 0 of kernel recv_at calls recv with 64 bytes at offset 100000 of a window of 100004 bytes, which cannot",
		make: func(d *checkRig) { d.launch("recv_at", 1, d.window, 100_000) }},
	{name: "a put past a window", want: "in block 2 of kernel put_from_last_block, put of 8 bytes",
		make: func(d *checkRig) { d.launch("put_from_last_block", 3, d.window, 100_000) }},

	{name: "a put after Free", want: "in block 2 of kernel put_from_last_block, with a window that has been freed, put of 8 bytes", make: func(d *checkRig) {
		handle, _ := d.freed(d.window)
		require.ErrorContains(d, d.tryLaunch("store_own", 1, d.window, 0), "launching store_own: MULTIPEER_CHECK: it is given a window")
		d.launch("put_from_last_block", 3, handle, 8)
	}},
	{name: "a target after Free", want: "in block 0 of kernel put_value, with a window that has been freed, put of 1 values", make: func(d *checkRig) {
		handle, _ := d.freed(d.window)
		d.launch("put_value", 1, handle, 8)
	}},
	{name: "data after Free", want: `block 0 of function store_own called data\(\) of a window of 100004 bytes that has been freed`, make: func(d *checkRig) {
		handle, _ := d.freed(d.window)
		d.launch("store_own", 1, handle, 0)
	}},
	{name: "a store after a team's Free", want: "kernel store_address wrote at offset 40 .* of 64 bytes that has been freed", make: func(d *checkRig) {
		team, err := d.tr.World().Subset([]int{1, 0})
		require.NoError(d, err)
		w, err := team.NewWindow(d.Ctx, 64)
		require.NoError(d, err)
		_, address := d.freed(w)
		d.launch("store_address", 1, d.window, address+40)
	}},

	{name: "two senders", want: "two groups use channel 2 with rank 1 at once: block [01] of kernel all_send is in send, and block [01] of kernel all_send calls send",
		make: func(d *checkRig) { d.launch("all_send", 2, d.window, 0) }},
	{name: "two consumers", want: "two groups use signal 5 with rank 1 at once: .*the group from thread 32 in block 0 of kernel all_consume",
		make: func(d *checkRig) { d.launch("all_consume", 1, d.window, 0) }},
	{name: "two at a barrier", want: "two groups use barrier 3 with rank 1 at once: block [01] of kernel all_meet is in barrier",
		make: func(d *checkRig) { d.launch("all_meet", 2, d.window, 0) }},
	{name: "a kernel and a stream call", want: "two groups use channel 2 .*(all_recv.*mp_call_recv|mp_call_recv.*all_recv)", make: func(d *checkRig) {
		if d.launch("all_recv", 1, d.window, 0); d.Rank.Rank == 0 {
			require.Error(d, d.tr.World().Do(d.Ctx, transport.Recv{Peer: 1, Channel: 2, Buffer: d.window.Ptr(), Bytes: 8}))
		}
	}},
}

func TestTheCheckingModeNamesMistakes(t *testing.T) {
	job := checkedJob()
	job.Mode = ranktest.Goroutines
	ranktest.Everywhere(t, job, func(r *ranktest.Rank) {
		for _, mistake := range mistakes {
			if mistake.mappedOnly && r.Remote(1-r.Rank) {
				continue
			}
			d := newCheckRig(r)
			mistake.make(d)
			select {
			case <-d.tr.Done():
			case <-r.Ctx.Done():
			}
			require.Regexp(r, "^rank 0.*"+mistake.want, fmt.Sprint(d.tr.Err()), mistake.name)
			r.Barrier()
			require.NoError(r, d.tr.Close(), mistake.name)
		}
		d := newCheckRig(r)
		d.storeUnseen(checkedWindowBytes)
		if err := d.tr.Close(); r.Rank == 0 {
			require.ErrorIs(r, err, transport.ErrBadOutput)
			require.ErrorContains(r, err, ", before Close")
		}
	})
}

func TestTheCheckingModeRaisesNoFalseAlarm(t *testing.T) {
	ranktest.NoLeaksWithoutGPU(t)
	ranktest.Everywhere(t, checkedJob(), func(r *ranktest.Rank) {
		d := newCheckRig(r)
		world, peer := d.tr.World(), 1-r.Rank
		team, err := world.Subset([]int{1, 0})
		require.NoError(r, err)
		// Windows of this size push each other out of the quarantines, and their room is used again.
		for _, tm := range []*transport.Team{world, world, world, team, team, team} {
			w, err := tm.NewWindow(r.Ctx, 17<<20)
			require.NoError(r, err)
			last := make([]byte, 8)
			require.NoError(r, d.tr.Device().Read(last, w.Ptr().Add(w.Size()-8)))
			require.Equal(r, make([]byte, 8), last)
			part, err := w.Slice(w.Size()-256<<10, 256<<10)
			require.NoError(r, err)
			require.NoError(r, d.tryLaunch("take_turns", 2, part, 0))
			require.NoError(r, world.Enqueue(d.stream, transport.SendRecv{
				Send: transport.Send{Peer: peer, Buffer: w.Ptr(), Bytes: 8}, Recv: transport.Recv{Peer: peer, Buffer: w.Ptr().Add(w.Size() - 8), Bytes: 8},
			}, transport.Barrier{}))
			require.NoError(r, w.Free(r.Ctx))
		}
		require.NoError(r, d.stream.Sync(r.Ctx))
		require.NoError(r, d.tr.Close())
	})
}

func TestRanksMustAgreeOnTheCheckingMode(t *testing.T) {
	t.Setenv("MULTIPEER_CHECK", "off")
	ranktest.Run(t, ranktest.Job{Ranks: 2, Config: func(rank int) transport.Config { return transport.Config{Check: rank == 1} }}, func(r *ranktest.Rank) {
		_, err := transport.New(r.Ctx, r.Boot, r.Config())
		require.ErrorIs(r, err, device.ErrBadArgument)
		require.ErrorContains(r, err, "MULTIPEER_CHECK")
	})
}
