package transport_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/nvl"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

const smallBuffer = 256

func TestManyBuffersTakeNoDescriptorOrMappingEach(t *testing.T) {
	count := 10_000
	if testing.Short() {
		count = 200
	}
	job := inProcesses
	job.Timeout = 10 * time.Minute // for a busy machine
	ranktest.Everywhere(t, job, func(r *ranktest.Rank) {
		tr := r.Transport()
		pool := alloc(r, tr, count*smallBuffer).Ptr()
		before := ranktest.Holdings(r.T)
		var windows, opened []*transport.Window
		var tokens []transport.Token
		for i := range count {
			local := registerLocal(r, tr, pool.Add(i*smallBuffer), smallBuffer)
			windows, tokens = append(windows, local, register(r, tr, local.Ptr(), smallBuffer)), append(tokens, share(r, local))
		}
		all, err := transport.Agree(r.Ctx, tr, tokens[:count/10], nil)
		require.NoError(r, err)
		for _, token := range all[1-r.Rank] {
			opened = append(opened, openToken(r, tr, token))
		}
		require.NoError(r, tr.Barrier(r.Ctx))
		// The tables take eight allocations at most, each with a descriptor and a mapping.
		held := ranktest.HeldSince(r.T, before)
		require.LessOrEqual(r, len(held), 24, held)
		for _, w := range append(windows, opened...) {
			require.NoError(r, w.Free(r.Ctx))
		}
		require.NoError(r, tr.Barrier(r.Ctx))
	})
}

func TestBuffersInOneAllocationShareItsMappings(t *testing.T) {
	c := newCluster(t, stub.HGX(2)).fill(2, 0).fill(1, 1).allPeers()
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		pool, driver := alloc(r, tr, 50*smallBuffer), c.ranks[r.Rank]
		windows := []*transport.Window{register(r, tr, pool.Ptr(), smallBuffer)}
		before := len(driver.Calls())
		for i := 1; i < 50; i++ {
			windows = append(windows, register(r, tr, pool.Ptr().Add(i*smallBuffer), smallBuffer))
		}
		for _, call := range driver.Calls()[before:] {
			require.NotRegexp(r, "^cuIpc|^cuMemAlloc", call, "for a mapped peer, the helper process or a table")
		}
		for _, w := range windows {
			verifyWindow(r, tr, w)
			require.NoError(r, w.Free(r.Ctx))
		}
		require.NoError(r, pool.Free())
	})
}

// BenchmarkManyBuffers registers so many buffers on two ranks, together or alone with a token each, and then frees them.
// The time for each buffer should not depend on their number.
func BenchmarkManyBuffers(b *testing.B) {
	for _, path := range []topology.Transport{topology.NVL, topology.TCP} {
		for _, how := range []string{"together", "alone"} {
			for _, count := range []int{1000, 10_000} {
				b.Run(fmt.Sprint(path, "/", how, "/", count), func(b *testing.B) {
					var ranks errgroup.Group
					for rank, boot := range bootstrap.InProcess(2) {
						config := transport.Config{DeviceKind: device.Host, Sharing: []nvl.Sharing{nvl.FD}}
						if path == topology.TCP {
							config.Topology = topology.Settings{HostID: fmt.Sprint("host", rank), Networks: []topology.Transport{path}}
						}
						ranks.Go(func() error {
							defer boot.Close()
							return registerMany(b, boot, config, how == "alone", count)
						})
					}
					require.NoError(b, ranks.Wait())
					b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*count), "us/buffer")
				})
			}
		}
	}
}

func registerMany(b *testing.B, boot bootstrap.Bootstrap, config transport.Config, alone bool, count int) error {
	b.Helper()
	ctx := b.Context()
	tr, err := transport.New(ctx, boot, config)
	if err != nil {
		return err
	}
	defer tr.Close()
	if err := tr.Exchange(ctx); err != nil {
		return err
	}
	pool, err := tr.Device().Alloc(count * smallBuffer)
	if err != nil {
		return err
	}
	add := tr.Register
	if alone {
		add = func(_ context.Context, at device.Ptr, bytes int) (w *transport.Window, err error) {
			if w, err = tr.RegisterLocal(at, bytes); err == nil {
				_, err = w.Share()
			}
			return w, err
		}
	}
	if tr.Rank() == 0 {
		b.ResetTimer()
		defer b.StopTimer()
	}
	windows := make([]*transport.Window, count)
	for range b.N {
		for i := range windows {
			if windows[i], err = add(ctx, pool.Ptr().Add(i*smallBuffer), smallBuffer); err != nil {
				return err
			}
		}
		for _, w := range windows {
			if err := w.Free(ctx); err != nil {
				return err
			}
		}
	}
	return tr.Barrier(ctx)
}
