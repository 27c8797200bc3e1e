// Package devicetest runs a test on every kind of device.
package devicetest

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/stub"
	"github.com/multipeer/multipeer/internal/testenv"
)

// Each runs test on the host, on the stub CUDA driver and on a GPU, as subtests of those names. Each
// call of open returns a new Device on the same GPU, which is closed when the test ends.
func Each(t *testing.T, test func(t *testing.T, open func() *device.Device)) {
	t.Run("host", func(t *testing.T) {
		testenv.Tool(t, "g++")
		run(t, test, device.Host, device.Open, func(err error) { testenv.Missing(t, err.Error()) })
	})
	t.Run("stub", func(t *testing.T) {
		process := stub.Start(t, stub.HGX(1)).Process(0)
		run(t, test, device.CUDA, process.Open, func(err error) { t.Fatal(err) })
	})
	t.Run("cuda", func(t *testing.T) {
		run(t, test, device.CUDA, device.Open, func(err error) { testenv.NoGPU(t, err) })
	})
}

func run(t *testing.T, test func(*testing.T, func() *device.Device), kind device.Kind,
	open func(device.Options) (*device.Device, error), absent func(error),
) {
	test(t, func() *device.Device {
		dev, err := open(device.Options{Kind: kind})
		if errors.Is(err, device.ErrNotSupported) {
			absent(err)
		}
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, dev.Close()) })
		return dev
	})
}
