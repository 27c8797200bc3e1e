package kernels_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/transport"
)

// A refusal is a bad call that rank 1 of two makes: see testdata/refusals.cuh for the names in it.
type refusal struct {
	call string
	code string // as in C++
	told string // a pattern for what the host then says of the call
}

const refusalWindow = 4096

var refusals = []refusal{
	{"to.put(g, w, 4000, w, 8, 97)", "bad_window",
		"put of 97 bytes from offset 8 of a window of 4096 bytes to offset 4000 of one of 4096 bytes at rank 0, on channel 3; stay within"},
	{"to.put_async(g, w, 0, w, 8, -8)", "bad_window", "put of -8 bytes from offset 8 "},
	{"to.get(g, w, 16, Window{}, 0, 8)", "bad_window", "get of 8 bytes to offset 16 of a window of 4096 bytes from offset 0 of one of 0 bytes at rank 0"},
	{"h.peer(2).channel(0).get_async(g, w, 0, w, 0, 8)", "bad_rank", "get of 8 bytes .* at rank 2, on channel 0; use a rank from 0"},
	{"h.peer(1).channel(0).put(g, w, 8, w, 0, 64)", "bad_argument", "put of 64 bytes from offset 0 .* to offset 8 .* at rank 1.*overlap"},
	{"h.peer(1).channel(0).get(g, w, 0, w, 63, 64)", "bad_argument", "get of 64 bytes to offset 0 .* from offset 63 .* at rank 1.*overlap"},
	{"to.put_signal(g, w, 0, w, 8, 16, Signal::add(256))", "bad_signal", "put_signal of 16 bytes .* at rank 0, with signal 256 on channel 3"},
	{"to.put_signal(g, w, 4096, w, 8, 16, Signal::add(5))", "bad_window", "put_signal of 16 bytes .* to offset 4096 "},
	{"peer.channel(16).signal(g, Signal::set(5, 1))", "bad_channel", "signal 5 to rank 0 on channel 16; use a channel below"},
	{"to.set_flag(g, w, 12, 1)", "bad_window", "set_flag at offset 12 of a window of 4096 bytes at rank 0, on channel 3"},

	{"to.send(g, nullptr, 8)", "bad_argument", "send of 8 bytes at 0x0 to rank 0 on channel 3"},
	{"to.recv(g, w.data(), 6, words)", "bad_argument", "recv of 6 bytes at 0x[0-9a-f]+ from rank 0 on channel 3"},
	{"send_recv(g, nobody, w.data(), to, w.data() + 8, 8)", "bad_rank", "send_recv, sending 8 bytes at 0x[0-9a-f]+ to rank -1 on channel 0"},
	{"send_recv(g, to, w.data(), 8, to, nullptr, 24)", "bad_argument", "send_recv, receiving 24 bytes at 0x0 from rank 0 on channel 3"},
	{"send_recv(g, to, w.data(), to, w.data() + 16, 20000)", "bad_argument", "send_recv of 20000 bytes .* two buffers that do not overlap"},
	{"forward(g, nobody, to, nullptr, 8)", "bad_rank", "forward of 8 bytes from rank -1 on channel 0"},
	{"forward(g, to, nobody, nullptr, 8)", "bad_rank", "forward of 8 bytes to rank -1 on channel 0"},
	{"forward(g, to, to, w.data() + 1, 8, words)", "bad_argument", "forward of 8 bytes from rank 0 on channel 3, with a copy at 0x[0-9a-f]*1;"},

	{"peer.wait(g, 300, Compare::eq, 0)", "bad_signal", "wait for signal 300 from rank 0; use a signal below"},
	{"peer.test(g, 301, Compare::eq, 0)", "bad_signal", "test of signal 301 from rank 0"},
	{"peer.consume(g, 302)", "bad_signal", "consume of signal 302 from rank 0"},
	{"peer.read(303, word)", "bad_signal", "read of signal 303 from rank 0"},
	{"peer.wait_flag(g, w, 4096, Compare::eq, 0)", "bad_window", "wait_flag for rank 0 at offset 4096 of a window of 4096 bytes"},
	{"peer.read_flag(w, 4, word)", "bad_window", "read_flag of rank 0 at offset 4 "},
	{"h.peer(7).wait_packet(w.data<Packet>(), 9, packet)", "bad_rank", "wait_packet from rank 7 with tag 9"},
	{"peer.fetch_add(w, 4, 1, word)", "bad_window", "fetch_add at offset 4 of a window of 4096 bytes at rank 0"},
	{"peer.swap(w, 4096, 1, word)", "bad_window", `\): swap at offset 4096 `},
	{"h.peer(2).compare_swap(w, 8, 0, 1, word)", "bad_rank", "compare_swap at offset 8 .* at rank 2"},
	{"unless(peer.pointer(w, 4090, 7), Code::bad_window)", "bad_window", "pointer to 7 bytes at offset 4090 of a window of 4096 bytes at rank 0"},
	{"unless(h.peer(2).pointer(w), Code::bad_rank)", "bad_rank", "pointer to 1 bytes .* at rank 2"},
	{"h.ibgda(1).flush(g)", "unconnected", "flush of rank 1; connect the peer first"},
	{"h.barrier(g, 256)", "bad_barrier", "barrier 256; use a barrier below"},

	{"Target(h, 0, w).put_value(6, 1)", "bad_window", "put of 1 values of 4 bytes, at a stride of 1, to offset 6 of a window of 4096 bytes at rank 0"},
	{"Target(h, 0, w).get_strided(g, w.data<int>(), 1, 8, -1, 4)", "bad_window", "get of 4 values of 4 bytes, at a stride of -1, from offset 8 "},
	{"Target(h, 0, w).put_strided(g, 0, 1L << 61, w.data<int>(), 1, 9)", "bad_window", "put of 9 values of 4 bytes, at a stride of 2305843009213693952,"},
	{"Target(h, 0, w).put_strided(g, 0, 0, w.data<int>(), 0, -1)", "bad_window", "put of -?[0-9]+ values of 4 bytes, at a stride of 0,"},
	{"Target(h, 2, w).atomic(AtomicOp::bor, 0, 1)", "bad_rank", "atomic at offset 0 .* at rank 2"},
	{"Target(h, 0, w).get(g, nullptr, 0, 8)", "bad_argument", "get of 8 bytes to 0x0 from offset 0 of a window of 4096 bytes at rank 0"},
	{"Target(h, 1, w).put(g, 8, w.data(), 64)", "bad_argument", "put of 64 bytes from 0x[0-9a-f]+ to offset 8 .* at rank 1.*overlap"},
	{"Target(h, 0, w).put_signal(g, 0, w.data(), 8, Flag::set(4096, 1))", "bad_window", "signal at offset 4096 of a window of 4096 bytes at rank 0"},
	{"wait_until<int>(h, nullptr, Compare::eq, 0)", "bad_argument", "wait or test for 1 words of 4 bytes at 0x0"},

	{"Multicast(h, 2).put(g, w, 4090, w, 0, 7)", "bad_window", "multicast put of 7 bytes from offset 0 .* to offset 4090 .* on channel 2"},
	{"Multicast(h, 2).put(g, w, 16, w, 0, 32)", "bad_argument", "multicast put of 32 bytes .*overlap"},
	{"Multicast(h, 16).reduce<float>(g, w, 0, w, 64, 3, Op::sum)", "bad_channel", "multicast reduce of 12 bytes to offset 0 .* from offset 64 .* on channel 16"},
	{"Multicast(h, 2).reduce<float>(g, w, 2, w, 64, 3, Op::sum)", "bad_argument", "multicast reduce of 12 bytes to offset 2 "},
	{"Multicast(h, 2).reduce<float>(g, w, 0, w, 64, 3, Op(9))", "bad_argument", "multicast reduce with operation 9; use sum, min or max$"},
}

// unconnectedRefusals need a network peer that is not connected.
var unconnectedRefusals = []refusal{
	{"to.put(g, w, 0, w, 0, 8)", "unconnected", "put of 8 bytes .* at rank 0"},
	{"h.barrier(g, 1)", "unconnected", "barrier 1 with rank 0; connect the peer first"},
	{"Multicast(h, 2).put(g, w, 0, w, 64, 8)", "unconnected", "multicast put of 8 bytes"},
}

// versionRefusals get a handle of another layout. They include the questions after which a kernel may return.
var versionRefusals = func() (list []refusal) {
	for _, call := range []string{
		"h.status()", "peer.status()", "to.status()", "h.abort(Code::timeout)", "h.flush(g)", "h.barrier(g)",
		"to.signal(g, Signal::add(0))", "h.fence(g)", "Target(h, 0, w).put_value(0, 1)", "Multicast(h, 0).put(g, w, 0, w, 64, 8)",
		"unless(h.healthy(), Code::bad_version)", "unless(peer.pointer(w), Code::bad_version)",
		"unless(h.type(0) != Type::none, Code::bad_version)", "unless(h.to_world(0) >= 0, Code::bad_version)",
		"unless(h.to_nvl(1) >= 0, Code::bad_version)", "unless(h.from_nvl(0) >= 0, Code::bad_version)",
	} {
		list = append(list, refusal{call, "bad_version", "build it again with this library's headers"})
	}
	return list
}()

var allRefusals = slices.Concat(refusals, unconnectedRefusals, versionRefusals)

// refusalSource is one kernel for all cases, so that it is built once.
func refusalSource() device.Source {
	var cases strings.Builder
	for i, c := range allRefusals {
		fmt.Fprintf(&cases, "CASE(%d, %s, %s) ", i, c.code, c.call)
	}
	header, _ := testdata.ReadFile("testdata/refusals.cuh") // it is embedded
	return device.Source{Name: "refusals.cu", Text: "#define CASES " + cases.String() + "\n" + string(header)}
}

// A refuser is a rank that gives each case a new transport, on one device.
type refuser struct {
	*ranktest.Rank
	config transport.Config
	kernel *device.Kernel
	stream *device.Stream
	right  *device.Buffer // counts the threads that got the expected status
	// alter changes the handle that the kernel gets.
	alter func(*devicehandle.Handle)
}

func newRefuser(r *ranktest.Rank) *refuser {
	dev, err := device.Open(device.Options{Kind: r.Job.Device})
	require.NoError(r, err)
	r.Cleanup(func() { require.NoError(r, dev.Close()) })
	f := &refuser{Rank: r, config: r.Config(), alter: func(*devicehandle.Handle) {}}
	f.config.Device, f.config.DeviceKind, f.config.GPU, f.config.StagingBytes = dev, "", "", 16<<10
	f.stream, err = dev.NewStream()
	require.NoError(r, err)
	if r.Rank == 1 {
		module, err := dev.Compile(r.Ctx, refusalSource())
		require.NoError(r, err)
		f.kernel, err = module.Kernel("refused")
		require.NoError(r, err)
		f.right, err = dev.Alloc(8)
		require.NoError(r, err)
	}
	r.Barrier()
	return f
}

// launch makes the call, and returns the error of the Sync. Every thread must have got the case's status.
func (f *refuser) launch(handle devicehandle.Handle, w *transport.Window, c refusal, lenient bool) error {
	const threads = 40
	require.NoError(f, f.right.Fill(0))
	config := device.LaunchConfig{Grid: device.Dim3{X: 1}, Block: device.Dim3{X: threads}}
	require.NoError(f, f.stream.LaunchWith(f.kernel, config, handle, w, int32(slices.Index(allRefusals, c)), lenient, f.right))
	err := f.stream.Sync(f.Ctx)
	right := make([]uint64, 1)
	require.NoError(f, f.right.Read(0, layout.Bytes(right...)))
	require.EqualValues(f, threads, right[0], "threads that got %s from %s", c.code, c.call)
	return err
}

func (f *refuser) try(c refusal) {
	t := f.New(f.config)
	require.NoError(f, t.Exchange(f.Ctx))
	w, err := t.NewWindow(f.Ctx, refusalWindow)
	require.NoError(f, err)
	before := make([]byte, refusalWindow)
	for i := range before {
		before[i] = byte(i%251 + f.Rank.Rank)
	}
	require.NoError(f, t.Device().Write(w.Ptr(), before))
	handle, err := t.DeviceHandle()
	require.NoError(f, err)
	f.alter(&handle)

	if f.Rank.Rank == 1 {
		require.NoError(f, f.launch(handle, w, c, true), c.call)
	}
	require.NoError(f, t.Barrier(f.Ctx), "after a lenient %s", c.call)
	f.Barrier()
	if f.Rank.Rank == 1 {
		err = f.launch(handle, w, c, false)
	} else {
		<-t.Done()
		err = f.stream.Sync(f.Ctx)
	}
	var fault *transport.Fault
	require.ErrorAs(f, err, &fault, c.call)
	require.Equal(f, 1, fault.Rank, c.call)
	require.ErrorContains(f, err, "refused ("+c.code+")", c.call)
	require.Regexp(f, c.told, err.Error(), c.call)

	after := make([]byte, refusalWindow)
	require.NoError(f, t.Device().Read(after, w.Ptr()))
	require.Equal(f, before, after, "%s has changed the window", c.call)
	require.NoError(f, t.Close())
}

func refusalJob(paths ranktest.Paths) ranktest.Job {
	return ranktest.Job{Ranks: 2, Mode: ranktest.Goroutines, Paths: paths, Timeout: 5 * time.Minute}
}

func TestARefusedCallReachesEveryHostUnlessItIsLenient(t *testing.T) {
	ranktest.Everywhere(t, refusalJob(""), func(r *ranktest.Rank) {
		f := newRefuser(r)
		for _, c := range refusals {
			f.try(c)
		}
	})
}

func TestACallToAnUnconnectedPeerIsRefused(t *testing.T) {
	ranktest.Everywhere(t, refusalJob(ranktest.Networked), func(r *ranktest.Rank) {
		f := newRefuser(r)
		f.config.Peers = []int{}
		for _, c := range unconnectedRefusals {
			f.try(c)
		}
	})
}

func TestAHandleOfAnotherLayoutReachesTheHost(t *testing.T) {
	ranktest.Everywhere(t, refusalJob(ranktest.Mapped), func(r *ranktest.Rank) {
		f := newRefuser(r)
		f.alter = func(h *devicehandle.Handle) { h[0]++ }
		for _, c := range versionRefusals {
			f.try(c)
		}
	})
}
