package device_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
)

// BenchmarkLaunch times an empty kernel from Launch to the end of Sync, on the default device.
func BenchmarkLaunch(b *testing.B) {
	dev := must(device.Open(device.Options{}))(b)
	defer dev.Close()
	nothing := must(must(dev.Compile(b.Context(), kernels))(b).Kernel("nothing"))(b)
	stream := must(dev.NewStream())(b)
	for _, threads := range []int{1, 128, 1024} {
		b.Run(fmt.Sprintf("%s/%d", dev.Info().Kind, threads), func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, stream.Launch(nothing, 1, threads))
				require.NoError(b, stream.Sync(b.Context()))
			}
		})
	}
}
