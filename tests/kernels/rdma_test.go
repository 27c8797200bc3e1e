package kernels_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/probe"
	"github.com/multipeer/multipeer/internal/testkit/devicetest"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/stubhost"
	"github.com/multipeer/multipeer/internal/testkit/stubnic"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

// TestMain gives the C++ programs their seed.
func TestMain(m *testing.M) {
	seed := stubnic.Seed()
	if m.Run() != 0 {
		fmt.Printf("the stand-ins for NICs had %s=%d\n", stubnic.SeedVariable, seed)
	}
}

var orderScenarios = []string{"put_then_set", "changes_to_one_word", "atomic_results"}

func TestAChannelKeepsItsOrder(t *testing.T) {
	source := build(t, "order.cu")
	ranktest.Each(t, 3, func(r *ranktest.Rank) {
		g := newRig(r, source, 64<<10)
		for seed, scenario := range orderScenarios {
			g.run(scenario, seed, 24)
		}
	})
}

func TestTheQueueUnderManySchedules(t *testing.T) {
	output, err := runProgram(t, "schedules.cc", nil, "-O1", "-fno-strict-aliasing")
	require.NoError(t, err, output)
	require.Equal(t, "passed\n", output)
}

func TestTheQueueNeedsEachOfItsSteps(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		mutation
		fault string
	}{
		"a backlog below zero": {
			mutation{"queue.cuh", "const int64_t backlog", "const uint64_t backlog"}, "more requests count as complete",
		},
		"the record before the doorbell": {
			mutation{"queue.cuh", "store_release(q_.record + 1,", "release_to_register(q_.doorbell, last_word_); store_release(q_.record + 1,"},
			"the doorbell is ahead of its record",
		},
		"the read before a set": {
			mutation{"network.cuh", "batch.add(flush());", "batch.add(flush_results());"}, "an update can pass its data",
		},
		"the fence of a set": {mutation{"network.cuh", "set.fenced()", "set"}, "an update can pass its data"},
		"the write behind a get": {
			mutation{"network.cuh", "if (lags && !awaits) max_local(&marks.results_unflushed, batch.end());", ""}, "a flush has returned early",
		},
	} {
		t.Run(name, func(t *testing.T) {
			output, err := runProgram(t, "schedules.cc", &c.mutation, "-fno-strict-aliasing")
			require.Error(t, err)
			require.Contains(t, output, c.fault)
		})
	}
}

func TestTheSuiteOverStandInNICs(t *testing.T) {
	t.Run("two rails", func(t *testing.T) { ranktest.OverStandInNICs(t, topology.IBGDA, ranktest.TwoRails) })
	t.Run("a scarce pool", func(t *testing.T) { ranktest.OverStandInNICs(t, topology.IBGDA, ranktest.ScarcePool) })
}

// The stand-in decodes the kernels' requests with the vendor's header, and watches each doorbell.
func TestOverStandInNICs(t *testing.T) {
	ranktest.SkipOverStandInNICs(t)
	for name, c := range map[string]struct {
		kind      topology.Transport
		linkLayer string
		rails     int
		gpu       bool // of the stub driver; the host device's kernels leave doorbells to a thread
		trait     stubnic.Trait
	}{
		"kernels ring, InfiniBand":      {topology.IBGDA, probe.InfiniBand, 1, true, ""},
		"kernels ring, two RoCE rails":  {topology.IBGDA, probe.Ethernet, 2, true, ""},
		"kernels ring, on an Arm host":  {topology.IBGDA, probe.InfiniBand, 1, true, stubnic.LateResults},
		"a thread rings":                {topology.IBGDA, probe.InfiniBand, 1, false, ""},
		"a proxy for GPUs that reorder": {topology.Verbs, probe.Ethernet, 1, true, stubnic.ReorderingGPU},
		"the same, on two rails":        {topology.Verbs, probe.Ethernet, 2, true, stubnic.ReorderingGPU},
	} {
		t.Run(name, func(t *testing.T) {
			if c.rails == 1 || c.kind == topology.Verbs {
				testenv.FullRunOnly(t)
			}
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
				configs[i].RDMA = ibgda.Options{Rails: c.rails, QueuePairs: 2 / c.rails, QueueDepth: 64}
				configs[i].RDMA.PoolBytes = []int{0, 1}[i] // so rank 1 must fetch its messages
				if nics[i].Give(stubnic.All, c.trait); c.trait == stubnic.LateResults {
					hosts[i].Arch = "arm64"
				}
				if !c.gpu {
					configs[i].Topology.Transport = c.kind
					continue
				}
				driver := cluster.Process(i)
				if c.trait == stubnic.ReorderingGPU {
					driver.ReorderWrites()
				}
				configs[i].Device = devicetest.Stub(t, driver, device.Options{})
			}
			for file, scenarios := range map[string][]string{
				"messages.cu":  {"ring", "stream", "reduce"},
				"one_sided.cu": {"put_then_notify", "get_all", "many_adders", "barriers"},
				"order.cu":     orderScenarios,
				"targets.cu":   targetScenarios,
			} {
				if file == "targets.cu" && (c.trait == "" || c.rails > 1) {
					continue // the suite over stand-in NICs has run those
				}
				source := build(t, file)
				job := ranktest.Job{Ranks: 2, Config: func(rank int) transport.Config { return configs[rank] }}
				ranktest.Run(t, job, func(r *ranktest.Rank) {
					r.Machine = hosts[r.Rank]
					g := newRig(r, source, 96<<10)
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
