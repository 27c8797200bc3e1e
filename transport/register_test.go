package transport_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/abi/cuda"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/transport"
)

func alloc(r *ranktest.Rank, tr *transport.MultiPeerTransport, bytes int) *device.Buffer {
	buffer, err := tr.Device().Alloc(bytes)
	require.NoError(r, err)
	return buffer
}

func register(r *ranktest.Rank, tr *transport.MultiPeerTransport, at device.Ptr, bytes int) *transport.Window {
	r.Helper()
	w, err := tr.Register(r.Ctx, at, bytes)
	require.NoError(r, err)
	require.Equal(r, []any{at, bytes}, []any{w.Ptr(), w.Size()})
	return w
}

// verifyBuffers registers two overlapping buffers inside a larger allocation, at another offset on
// each rank.
func verifyBuffers(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
	const size, bytes = 64 << 10, 8000
	whole, offset := alloc(r, tr, size), 16+4112*r.Rank
	require.NoError(r, whole.Fill(0x5a))
	require.NoError(r, tr.Device().Fill(whole.Ptr().Add(offset), 0, bytes))
	windows := []*transport.Window{register(r, tr, whole.Ptr().Add(offset), bytes), register(r, tr, whole.Ptr().Add(offset), bytes/2)}
	for _, w := range windows {
		verifyWindow(r, tr, w)
		require.NoError(r, w.Free(r.Ctx))
	}
	around := slices.Delete(read[byte](r, tr, uint64(whole.Ptr()), size), offset, offset+bytes)
	require.Equal(r, slices.Repeat([]byte{0x5a}, size-bytes), around)
	require.NoError(r, whole.Free())
}

func TestBufferInTheMiddleOfAnAllocation(t *testing.T) {
	ranktest.Each(t, 3, func(r *ranktest.Rank) { verifyBuffers(r, r.Transport()) })
	t.Run("stub", func(t *testing.T) {
		c := newCluster(t, stub.HGX(1))
		together := c.Process(0)
		for _, gpu := range []int{0, 0, 1} {
			c.placeIn(together, 0, gpu)
		}
		c.place(0, 2)
		c.exchange(verifyBuffers)
	})
}

func TestKernelsUseARegisteredBuffer(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, Paths: ranktest.Mixed}, func(r *ranktest.Rank) {
		tr := r.Transport()
		d := newPeerRig(r, tr, 8)
		d.use(register(r, tr, alloc(r, tr, 1<<20).Ptr().Add(48*r.Rank), 500_002))
		d.swapWithAll("swap_halves") // Close ends the registration
	})
}

func TestBadBufferFailsOnAllAndDoesNoHarm(t *testing.T) {
	ranktest.Each(t, 2, func(r *ranktest.Rank) {
		tr := r.Transport()
		good := alloc(r, tr, 4096).Ptr()
		for _, test := range []struct {
			at    device.Ptr
			bytes int
			want  string
		}{
			{good.Add(8), 64, "a multiple of 16"},
			{0, 64, "want an address"},
			{good, 0, "from 1 byte"},
			{good.Add(16), 1 << 40, "past its allocation"},
			{16, 64, "not all mapped|not GPU memory"},
			{4096, 64, "not all mapped|not GPU memory"},
		} {
			if r.Rank == 0 {
				test.at, test.bytes = good, 64
			}
			_, err := tr.Register(r.Ctx, test.at, test.bytes)
			require.Regexp(r, test.want, err)
			require.ErrorContains(r, err, "rank 1")
		}
		verifyConnections(r, tr)
	})
}

const segmentBytes = 2 << 20

// mapSegments maps so many separate allocations end to end, as a framework's growing pool does.
func mapSegments(r *ranktest.Rank, library string, tr *transport.MultiPeerTransport, count int, handleTypes int32) device.Ptr {
	cu, err := cuda.Open(library)
	require.NoError(r, err)
	var (
		gpu     cuda.Device
		context cuda.Context
		base    cuda.Ptr
	)
	here, size := cuda.Location{Type: cuda.LocationDevice, Ordinal: int32(tr.Device().Info().Ordinal)}, uint64(count*segmentBytes)
	require.NoError(r, cu.DeviceGet(&gpu, here.Ordinal))
	require.NoError(r, cu.PrimaryCtxRetain(&context, gpu))
	do := func(call func() error) { require.NoError(r, cu.With(context, call)) }
	later := func(call func() error) { r.Cleanup(func() { do(call) }) }
	r.Cleanup(func() { require.NoError(r, cu.PrimaryCtxRelease(gpu)) })

	do(func() error { return cu.MemAddressReserve(&base, size, 0, 0, 0) })
	later(func() error { return cu.MemAddressFree(base, size) })
	for at := base; at < base+size; at += segmentBytes {
		var physical cuda.Allocation
		prop := cuda.AllocationProp{Type: cuda.AllocationPinned, HandleTypes: handleTypes, Location: here}
		do(func() error { return cu.MemCreate(&physical, segmentBytes, &prop, 0) })
		do(func() error { return cu.MemMap(at, segmentBytes, 0, physical, 0) })
		later(func() error { return cu.MemUnmap(at, segmentBytes) })
		do(func() error { return cu.MemRelease(physical) })
		do(func() error {
			return cu.MemSetAccess(at, segmentBytes, &cuda.AccessDesc{Location: here, Flags: cuda.AccessReadWrite}, 1)
		})
	}
	return device.Ptr(base)
}

// verifySegments registers a buffer that starts in the first of three segments and ends in the last.
func verifySegments(r *ranktest.Rank, library string, handleTypes int32) {
	tr := r.Transport()
	const bytes = 2*segmentBytes + 64
	base := mapSegments(r, library, tr, 3, handleTypes)
	require.NoError(r, tr.Device().Fill(base, 0, 3*segmentBytes))
	w := register(r, tr, base.Add(4096*r.Rank), bytes)
	verifyWindow(r, tr, w)
	require.NoError(r, w.Free(r.Ctx))

	_, err := tr.Register(r.Ctx, base.Add(segmentBytes), bytes)
	require.ErrorContains(r, err, "the range ends 64 bytes past its allocation")

	_, err = tr.Register(r.Ctx, mapSegments(r, library, tr, 1, 0), 64)
	require.ErrorContains(r, err, "virtual memory that was not created for such a handle")
}

func TestBufferOverSeveralSegments(t *testing.T) {
	testenv.FullRunOnly(t)
	for name, test := range map[string]struct {
		place       func(*testing.T) *cluster
		handleTypes int32
	}{
		"descriptors": {func(t *testing.T) *cluster {
			c := newCluster(t, stub.HGX(1)).fill(1, 0)
			together := c.Process(0)
			c.placeIn(together, 0, 1)
			c.placeIn(together, 0, 2)
			return c
		}, cuda.HandleFD},
		"fabric": {func(t *testing.T) *cluster { return newCluster(t, stub.NVL72(1)).fill(2, 0, 1) }, cuda.HandleFabric},
	} {
		t.Run(name, func(t *testing.T) {
			c := test.place(t)
			c.run(func(r *ranktest.Rank) { verifySegments(r, c.ranks[r.Rank].Library(), test.handleTypes) })
		})
	}
	t.Run("cuda", func(t *testing.T) {
		job := onOneGPU(2)
		job.Device, job.Mode = device.CUDA, ranktest.Processes
		ranktest.Run(t, job, func(r *ranktest.Rank) { verifySegments(r, cuda.Library, cuda.HandleFD) })
	})
}

func TestBuffersThatAGPUCannotOffer(t *testing.T) {
	c := newCluster(t, stub.NVL72(1)).fill(1, 0, 1)
	c.run(func(r *ranktest.Rank) {
		tr := r.Transport()
		pinned, err := tr.Device().AllocHost(64)
		require.NoError(r, err)
		_, err = tr.Register(r.Ctx, pinned.Ptr(), 64)
		require.ErrorContains(r, err, "it is host memory")
	})
}
