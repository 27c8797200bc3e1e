package kernels_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/devicetest"
	"github.com/multipeer/multipeer/internal/ranktest"
	"github.com/multipeer/multipeer/internal/stub"
	"github.com/multipeer/multipeer/internal/stubhost"
	"github.com/multipeer/multipeer/internal/stubnic"
	"github.com/multipeer/multipeer/internal/sysfs"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

// The stand-in decodes the kernels' requests with the vendor's header, and watches each doorbell.
func TestOverStandInNICs(t *testing.T) {
	for name, c := range map[string]struct {
		kind      topology.Transport
		linkLayer string
		rails     int
		gpu       bool // of the stub driver; the host device's kernels leave doorbells to a thread
		reorders  bool
	}{
		"kernels ring, InfiniBand":      {topology.IBGDA, sysfs.InfiniBand, 1, true, false},
		"kernels ring, two RoCE rails":  {topology.IBGDA, sysfs.Ethernet, 2, true, false},
		"a thread rings":                {topology.IBGDA, sysfs.InfiniBand, 1, false, false},
		"a proxy for GPUs that reorder": {topology.Verbs, sysfs.Ethernet, 1, true, true},
	} {
		t.Run(name, func(t *testing.T) {
			cluster := stub.Start(t, stub.HGX(2))
			var hosts [2]*stubhost.Host
			var nics [2]*stubnic.NICs
			var configs [2]transport.Config
			for i, desc := range cluster.Hosts {
				desc.NICs = desc.NICs[:c.rails]
				for j := range desc.NICs {
					desc.NICs[j].LinkLayer = c.linkLayer
				}
				hosts[i] = stubhost.New(t, desc)
				nics[i], configs[i] = stubnic.Plug(t, hosts[i]), smallRings(i)
				configs[i].RDMA = ibgda.Options{Rails: c.rails, QueuePairs: 1, QueueDepth: 64}
				if !c.gpu {
					configs[i].Topology.Transport = c.kind
					continue
				}
				driver := cluster.Process(i)
				if c.reorders {
					driver.ReorderWrites()
					nics[i].Give(stubnic.All, stubnic.ReorderingGPU)
				}
				configs[i].Device = devicetest.Stub(t, driver, device.Options{})
			}
			for file, scenarios := range map[string][]string{
				"messages.cu":  {"ring", "stream", "reduce"},
				"one_sided.cu": {"put_then_tell", "get_all", "many_adders", "barriers"},
			} {
				job := ranktest.Job{Ranks: 2, Config: func(rank int) transport.Config { return configs[rank] }}
				ranktest.Run(t, job, func(r *ranktest.Rank) {
					r.Ctx = hosts[r.Rank].Context(r.Ctx)
					g := newRig(r, file, 96<<10)
					require.Equal(r, c.kind, g.t.Type(1-r.Rank), g.t.Reason(1-r.Rank))
					require.Empty(r, g.t.Demotions())
					for seed, scenario := range scenarios {
						g.run(scenario, seed, 24)
					}
				})
			}
			for _, nic := range cluster.Hosts[0].NICs[:c.rails] {
				assert.Greater(t, nics[0].Sent(nic.Name), 2*64, "the ring of %s has not wrapped", nic.Name)
			}
		})
	}
}
