package prebuilt

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/testkit/devicetest"
)

func TestEachGPUGetsTheNewestPTXThatItRuns(t *testing.T) {
	both, one := Code{SM80: []byte("80"), SM90: []byte("90")}, Code{SM80: []byte("80")}
	for major, want := range map[int]string{8: "80", 9: "90", 10: "90", 12: "80"} {
		gpu := device.Info{Major: major, DriverVersion: oldestDriver}
		ptx, err := both.ptxFor(gpu)
		require.NoError(t, err)
		assert.Equal(t, want, string(ptx))
		ptx, err = one.ptxFor(gpu)
		require.NoError(t, err)
		assert.Equal(t, "80", string(ptx))
	}
}

func TestRecentPTXGoesOnlyToADriverThatLoadsIt(t *testing.T) {
	code := Code{SM80: []byte("80"), SM90Recent: []byte("recent")}
	for gpu, want := range map[device.Info]string{
		{Major: 9, DriverVersion: 12080}:  "80",
		{Major: 9, DriverVersion: 12090}:  "recent",
		{Major: 10, DriverVersion: 13000}: "recent",
		{Major: 8, DriverVersion: 13000}:  "80",
	} {
		ptx, err := code.ptxFor(gpu)
		require.NoError(t, err)
		assert.Equal(t, want, string(ptx), "%+v", gpu)
	}
}

func TestWhatCannotRunIsRefused(t *testing.T) {
	var code Code
	_, err := code.ptxFor(device.Info{Name: "V100", Major: 7, DriverVersion: 12040})
	require.ErrorContains(t, err, "V100 is sm_70")
	_, err = code.ptxFor(device.Info{Major: 9, DriverVersion: 11080})
	require.ErrorContains(t, err, "runs CUDA 11.8")
	_, err = code.Load(devicetest.Host(t))
	require.ErrorContains(t, err, "not linked in")
}
