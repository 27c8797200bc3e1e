package transport_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/nvl"
	"github.com/multipeer/multipeer/transport"
)

// BenchmarkStartUp times New, Exchange and a first window, for ranks in one process that share by
// descriptor as processes would. Their devices are open already: GPUs where there are any.
func BenchmarkStartUp(b *testing.B) {
	for _, size := range []int{2, 8} {
		b.Run(fmt.Sprint(size, " ranks"), func(b *testing.B) {
			devices := make([]*device.Device, size)
			for rank := range devices {
				dev, err := device.Open(device.Options{LocalRank: rank})
				require.NoError(b, err)
				defer dev.Close()
				devices[rank] = dev
			}
			transports := make([]*transport.MultiPeerTransport, size)
			for b.Loop() {
				var ranks errgroup.Group
				for rank, boot := range bootstrap.InProcess(size) {
					ranks.Go(func() error {
						t, err := transport.New(b.Context(), boot, transport.Config{Device: devices[rank], Sharing: []nvl.Sharing{nvl.FD}})
						if err != nil {
							return err
						}
						transports[rank] = t
						if err := t.Exchange(b.Context()); err != nil {
							return err
						}
						_, err = t.NewWindow(b.Context(), 1<<20)
						return err
					})
				}
				require.NoError(b, ranks.Wait())
				b.StopTimer()
				for _, t := range transports {
					require.NoError(b, t.Close())
				}
				b.StartTimer()
			}
		})
	}
}
