package doctor

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/probe"
	"github.com/multipeer/multipeer/internal/stub"
	"github.com/multipeer/multipeer/internal/stubhost"
)

func examine(t *testing.T, h *stubhost.Host, cudaErr error) *Report {
	t.Helper()
	r, err := Examine(h.Context(t.Context()), cudaErr)
	require.NoError(t, err)
	return r
}

func names(r *Report, holds func(Transport) bool) string {
	var list []string
	for _, transport := range r.Transports {
		if holds(transport) {
			list = append(list, transport.Name)
		}
	}
	return fmt.Sprint(list)
}

func usable(t Transport) bool  { return t.Usable }
func unready(t Transport) bool { return !t.MachineReady }

func tray() stub.Host { return stub.NVL72(1).Hosts[0] }

func TestAReadyMachine(t *testing.T) {
	r := examine(t, stubhost.New(t, tray()), nil)
	assert.Equal(t, "[self nvl mnnvl]", names(r, usable), "no network is claimed that this build cannot carry")
	assert.Equal(t, "[]", names(r, unready))
	assert.Equal(t, []Finding{notBuilt}, r.Transports[3].Missing)
	assert.Empty(t, r.Slow)
	assert.Contains(t, fmt.Sprint(r.Unchecked), "as root")
}

func TestALaptop(t *testing.T) {
	h := stubhost.New(t, stub.Host{})
	h.WithoutNVML()
	r := examine(t, h, errors.New("no driver"))
	assert.Equal(t, "[self nvl]", names(r, usable))
	assert.Equal(t, "[mnnvl ibgda verbs]", names(r, unready))
	assert.Contains(t, r.Transports[1].Detail, "host device only (no driver)")
}

func TestEachMissingPieceIsNamed(t *testing.T) {
	for problem, c := range map[string]struct {
		unready string
		spoil   func(*testing.T, *stubhost.Host)
	}{
		"no IMEX channel": {"[mnnvl]", func(_ *testing.T, h *stubhost.Host) { h.Remove("/dev/nvidia-caps-imex-channels") }},
		"nvidia_peermem":  {"[ibgda]", func(_ *testing.T, h *stubhost.Host) { h.Write("/proc/sys/kernel/osrelease", "5.4.0") }},
		"libmlx5":         {"[ibgda]", func(_ *testing.T, h *stubhost.Host) { h.Libraries = []string{probe.LibVerbs} }},
		"libibverbs":      {"[ibgda verbs]", func(_ *testing.T, h *stubhost.Host) { h.Libraries = []string{probe.LibMLX5} }},
		"no device node":  {"[ibgda verbs]", func(_ *testing.T, h *stubhost.Host) { h.Remove("/dev/infiniband") }},
		"limited to 64 KiB": {"[ibgda verbs]", func(_ *testing.T, h *stubhost.Host) {
			h.Write("/proc/self/limits", "Max locked memory  65536  unlimited")
		}},
		"MULTIPEER_P2P is off": {"[nvl mnnvl]", func(t *testing.T, _ *stubhost.Host) { t.Setenv("MULTIPEER_P2P", "0") }},
		"MULTIPEER_NETWORK":    {"[ibgda tcp]", func(t *testing.T, _ *stubhost.Host) { t.Setenv("MULTIPEER_NETWORK", "verbs") }},
	} {
		t.Run(problem, func(t *testing.T) {
			h := stubhost.New(t, tray())
			c.spoil(t, h)
			r := examine(t, h, nil)
			assert.Equal(t, c.unready, names(r, unready))
			assert.Contains(t, fmt.Sprint(r.Transports), problem)
		})
	}
}

func TestEachCauseOfSlownessIsNamed(t *testing.T) {
	const devices = "/sys/bus/pci/devices/"
	gpu := tray().GPUs[1]
	port := stubhost.Bridges(gpu.Slot)[2]
	acsOn := string(make([]byte, 0x100)) + "\x0d\x00\x01\x00\x1f\x00\x1d\x00"
	for problem, file := range map[string][2]string{
		"GPU 1 has a narrow PCIe link: x4 of x16":           {devices + gpu.BusID + "/current_link_width", "4"},
		"the IOMMU translates the DMA of GPU 1,":            {devices + gpu.BusID + "/iommu_group/type", "DMA-FQ"},
		"ACS sends peer traffic through the CPU at " + port: {devices + port + "/config", acsOn},
		"confined to one core (CPU 12)":                     {"/proc/self/status", "Cpus_allowed_list:\t12\n"},
		"doorbell":                                          {"/proc/driver/nvidia/params", `RegistryDwords: ""`},
	} {
		h := stubhost.New(t, tray())
		h.Write(file[0], file[1])
		slow := examine(t, h, nil).Slow
		require.Len(t, slow, 1, problem)
		assert.Contains(t, slow[0].Problem, problem)
	}

	desc := tray()
	desc.GPUs[0].SwitchLinks, desc.NICs = 16, desc.NICs[:2]
	slow := examine(t, stubhost.New(t, desc), nil).Slow
	require.Len(t, slow, 2)
	assert.Equal(t, "GPU 0 has 16 NVLinks to the NVSwitches, and others have 18", slow[0].Problem)
	assert.Equal(t, "the NIC is on another NUMA node for GPU 2, GPU 3", slow[1].Problem)
}
