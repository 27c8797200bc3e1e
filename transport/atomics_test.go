package transport_test

import (
	"bytes"
	_ "embed"
	"log/slog"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/stubnic"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

//go:embed testdata/atomics.cu
var atomicKernels string

const atomicsBlocks = 2

// An atomicsRig runs the kernels of atomics.cu on one rank.
type atomicsRig struct {
	*ranktest.Rank
	tr           *transport.MultiPeerTransport
	module       *device.Module
	stream       *device.Stream
	window       *transport.Window
	out, failure *device.Buffer
	rounds       int
}

// newAtomicsRig is collective.
func newAtomicsRig(r *ranktest.Rank, tr *transport.MultiPeerTransport, rounds int) *atomicsRig {
	testenv.Tool(r, "g++")
	c := &atomicsRig{Rank: r, tr: tr, rounds: rounds, out: alloc(r, tr, 1<<16), failure: alloc(r, tr, 4)}
	var err error
	c.module, err = tr.Device().Compile(r.Ctx, device.Source{Name: "atomics.cu", Text: atomicKernels})
	require.NoError(r, err)
	c.stream, err = tr.Device().NewStream()
	require.NoError(r, err)
	newWindow(r, tr, 1) // so that the next has an offset
	c.window = newWindow(r, tr, 64)
	r.Barrier()
	return c
}

func (c *atomicsRig) run(name string, threads, target int) (devicehandle.Status, []uint64) {
	kernel, err := c.module.Kernel(name)
	require.NoError(c, err)
	handle, err := c.tr.DeviceHandle()
	require.NoError(c, err)
	require.NoError(c, c.failure.Fill(0))
	require.NoError(c, c.stream.Launch(kernel, atomicsBlocks, threads, handle, c.window, target, c.rounds, c.out, c.failure))
	require.NoError(c, c.stream.Drain(c.Ctx))
	return read[devicehandle.Status](c.Rank, c.tr, uint64(c.failure.Ptr()), 1)[0],
		read[uint64](c.Rank, c.tr, uint64(c.out.Ptr()), atomicsBlocks*threads*c.rounds)
}

// contend is collective. However the ranks' steps interleave, the values that they found and the one
// that is left must be 0, 1, 2 and so on, each once.
func (c *atomicsRig) contend(targets ...int) {
	for _, target := range targets {
		for _, test := range []struct {
			kernel          string
			threads, offset int
		}{{"add", 4, 0}, {"pass_token", 2, 8}, {"count_under_lock", 1, 24}} {
			c.Barrier()
			status, found := c.run(test.kernel, test.threads, target)
			require.Equal(c, devicehandle.OK, status, "%s on rank %d: %v", test.kernel, target, c.tr.Err())
			if c.Barrier(); c.tr.Rank() == target {
				found = append(found, read[uint64](c.Rank, c.tr, uint64(c.window.Ptr().Add(test.offset)), 1)...)
			}
			all, err := c.tr.AllGather(c.Ctx, layout.Bytes(found...))
			require.NoError(c, err)
			values := make([]int, c.Size*atomicsBlocks*test.threads*c.rounds+1)
			copy(layout.Bytes(values...), slices.Concat(all...))
			slices.Sort(values)
			require.Equal(c, span(0, len(values)), values, "%s on rank %d", test.kernel, target)
		}
	}
}

// requireExecutors checks each rank's executor, given as its NIC or else its kind, and that kernels
// take a queue just where that is not the GPUs.
func requireExecutors(r *ranktest.Rank, tr *transport.MultiPeerTransport, want ...string) {
	r.Helper()
	entries := make([]layout.Peer, r.Size)
	if h := handleOf(r, tr); h.AtomicPeers != 0 {
		entries = read[layout.Peer](r, tr, h.AtomicPeers, r.Size)
	}
	for rank, entry := range entries {
		e := tr.AtomicExecutor(rank)
		require.Contains(r, []string{string(e.Kind), e.NIC}, want[rank%len(want)], "rank %d: %s", rank, e.Reason)
		require.Equal(r, e.Kind != topology.ExecutorGPUs && tr.Connected(rank), entry.Queued, "rank %d", rank)
		require.Equal(r, e.Kind == topology.ExecutorProxy && entry.Queued, entry.Type == layout.TypeTCP, "rank %d", rank)
	}
}

func TestAtomicsOfSelfMappedAndNetworkPeers(t *testing.T) {
	ranktest.Everywhere(t, ranktest.Job{Ranks: 3, GPU: "0"}, func(r *ranktest.Rank) {
		tr := r.New(r.Config())
		require.Equal(r, topology.ExecutorNone, tr.AtomicExecutor(0).Kind)
		require.NoError(r, tr.Exchange(r.Ctx))
		switch {
		case r.Job.Paths == ranktest.Mapped:
			requireExecutors(r, tr, "gpus")
			require.Zero(r, handleOf(r, tr).AtomicPeers)
		case ranktest.Network() == topology.TCP:
			requireExecutors(r, tr, "proxy")
			require.Equal(r, tr.NetworkPeers(), tr.TCP().Peers(), "side links make no peers")
		default:
			requireExecutors(r, tr, "nic")
		}
		newAtomicsRig(r, tr, 12).contend(0, 2)
	})
}

// On the stub driver, as on a GPU, the proxy carries out an atomic by one copy each way.
func TestAtomicsOfAProxyOnGPUMemory(t *testing.T) {
	testenv.FullRunOnly(t)
	for name, c := range map[string]func(*testing.T) *cluster{
		"PCIe":          func(t *testing.T) *cluster { return newCluster(t, stub.PCIe(2)).fill(2, 0) },
		"NVLink and IP": func(t *testing.T) *cluster { return newCluster(t, stub.HGX(2)).fill(2, 0).fill(1, 1).allPeers() },
	} {
		t.Run(name, func(t *testing.T) {
			c(t).run(func(r *ranktest.Rank) {
				tr := r.Transport()
				requireExecutors(r, tr, "proxy")
				require.Equal(r, r.Size == 3, handleOf(r, tr).QueuedPeers != 0, "barriers need not flush side links")
				newAtomicsRig(r, tr, 4).contend(0)
			})
		})
	}
}

func TestRanksThatNoNetworkPeerCanReachKeepTheGPUs(t *testing.T) {
	testenv.FullRunOnly(t)
	c := newCluster(t, stub.HGX(2)).fill(2, 0, 1)
	c.ranks[3].config.Peers = []int{0}
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		requireExecutors(r, tr, "proxy", "gpus", "gpus", "proxy")
	})
}

func TestAtomicsWithNoExecutorGiveAStatus(t *testing.T) {
	c := newCluster(t, stub.PCIe(2)).fill(2, 0)
	c.ranks[1].config.Topology.Networks = []topology.Transport{topology.None}
	c.run(func(r *ranktest.Rank) {
		tr := r.Transport()
		requireExecutors(r, tr, "none")
		require.Regexp(r, "rank 1 has no native atomics on rank 0's memory.*rank 1 cannot reach it by tcp", tr.AtomicExecutor(0).Reason)
		rig := newAtomicsRig(r, tr, 1)
		for target := range r.Size {
			status, _ := rig.run("add_leniently", 1, target)
			require.Equal(r, devicehandle.Unconnected, status)
		}
		r.Barrier()
		requireFilled(r, tr, rig.window, 0)
		r.Barrier()
		if r.Rank == 1 {
			rig.run("add", 1, 0)
		}
		require.Regexp(r, "^rank 1.*atomic at offset 0 of a window at rank 0; that rank has no executor", awaitFailure(r, tr))
	})
}

// withNICs is two GPUs of one host and one of another, each host with stand-ins for two NICs.
func withNICs(t *testing.T) (*cluster, []*stubnic.NICs) {
	m := stub.HGX(2)
	for i := range m.Hosts {
		m.Hosts[i].GPUs, m.Hosts[i].NICs = m.Hosts[i].GPUs[:2], m.Hosts[i].NICs[:2]
	}
	c := newCluster(t, m).fill(2, 0).fill(1, 1).everyNetwork().allPeers()
	return c, []*stubnic.NICs{stubnic.Plug(t, c.hosts[0]), stubnic.Plug(t, c.hosts[1])}
}

func TestAtomicsThroughOneNIC(t *testing.T) {
	c, _ := withNICs(t)
	c.run(func(r *ranktest.Rank) {
		tr := r.Transport()
		requireExecutors(r, tr, "mlx5_0", "mlx5_1", "mlx5_0")
		require.Nil(r, tr.TCP())
		require.Equal(r, tr.NetworkPeers(), tr.IBGDA().Peers())
		newAtomicsRig(r, tr, 4).contend(1, 2)
	})
}

func TestANICsAtomicsOnFourBytesSpareTheirNeighbour(t *testing.T) {
	c, nics := withNICs(t)
	c.ranks[2].config.Topology.Networks = []topology.Transport{topology.Verbs}
	c.run(func(r *ranktest.Rank) {
		tr := r.Transport()
		requireExecutors(r, tr, "nic")
		rig := newAtomicsRig(r, tr, 2)
		nics[0].Give(stubnic.All, stubnic.SlowAtomics)
		status, _ := rig.run("add_beside_stores", 2, 1)
		require.Equal(r, devicehandle.OK, status, tr.Err())
	})
}

// The puts take a NIC, and the atomic takes a proxy.
func TestAFenceHoldsBackAnAtomicOnAnotherLink(t *testing.T) {
	c, nics := withNICs(t)
	c.ranks[1].config.Topology.Networks = []topology.Transport{topology.TCP}
	c.ranks[0].config.Peers = []int{1, 2} // so that no put waits for a first contact
	c.run(func(r *ranktest.Rank) {
		tr := r.Transport()
		rig := newAtomicsRig(r, tr, 1)
		if r.Rank == 0 {
			require.Equal(r, topology.IBGDA, tr.Type(2))
			nics[0].Give(stubnic.All, stubnic.Stalled)
			healed := make(chan struct{})
			time.AfterFunc(200*time.Millisecond, func() { nics[0].Heal(stubnic.All, stubnic.Stalled); close(healed) })
			defer func() { <-healed }()
		}
		status, _ := rig.run("add_behind_a_fence", 1, 2)
		require.Equal(r, devicehandle.OK, status, tr.Err())
		r.Barrier()
	})
}

func TestExecutorAvoidsADeadNIC(t *testing.T) {
	testenv.FullRunOnly(t)
	c, nics := withNICs(t)
	nics[0].Give("mlx5_0", stubnic.CutOff)
	c.run(func(r *ranktest.Rank) {
		tr := r.Transport()
		requireExecutors(r, tr, "mlx5_1", "mlx5_1", "mlx5_0")
		newAtomicsRig(r, tr, 2).contend(0)
	})
}

// The GPUs are mapped over PCIe, so nothing but the links for atomics tries the NICs.
func TestExecutorFallsBackOnTheProxy(t *testing.T) {
	m := stub.PCIe(2)
	m.Hosts[0].NICs = stub.HGX(1).Hosts[0].NICs[:3]
	c := newCluster(t, m).fill(2, 0).everyNetwork()
	stubnic.Plug(t, c.hosts[0]).Fail("ibv_open_device", 0, syscall.EACCES)
	var log bytes.Buffer
	c.ranks[0].config.Logger = slog.New(slog.NewTextHandler(&log, nil))
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		requireExecutors(r, tr, "proxy")
		require.Regexp(r, "could not reach rank 1's mlx5_.: .*permission denied", tr.AtomicExecutor(1).Reason)
		require.Empty(r, tr.Demotions())
	})
	require.Equal(t, 2, bytes.Count(log.Bytes(), []byte("the planned executor of atomics failed")), "two NICs of the three")
}

func TestOneRankWithoutRDMASendsAllAtomicsToProxies(t *testing.T) {
	testenv.FullRunOnly(t)
	for name, late := range map[string]bool{"in Exchange": false, "later": true} {
		t.Run(name, func(t *testing.T) {
			c, _ := withNICs(t)
			c.ranks[1].config.Topology.Networks = []topology.Transport{topology.TCP}
			for _, p := range c.ranks {
				if late {
					p.config.Peers, p.config.SparePeers = []int{}, 2
				}
			}
			c.run(func(r *ranktest.Rank) {
				tr := r.Transport()
				requireExecutors(r, tr, "proxy")
				rig := newAtomicsRig(r, tr, 2)
				require.NoError(r, tr.Connect(r.Ctx, 2))
				r.Barrier()
				require.Equal(r, []topology.Transport{topology.IBGDA, topology.TCP, topology.Self}[r.Rank], tr.Type(2))
				requireExecutors(r, tr, "proxy")
				rig.contend(0, 2)
			})
		})
	}
}
