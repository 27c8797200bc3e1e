package transport_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/abi/cuda"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/stubhost"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/nvl"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

func TestTwoHGXHosts(t *testing.T) {
	gpus := shortOr(2, 8)
	newCluster(t, stub.HGX(2)).fill(gpus, 0, 1).everyNetwork().exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		require.Equal(r, span(r.Rank/gpus*gpus, r.Rank/gpus*gpus+gpus), tr.NVL().Ranks())
		for _, peer := range tr.NVLPeers() {
			require.Equal(r, topology.LinkNVLink, tr.Link(peer))
			require.Equal(r, nvl.FD, tr.NVL().Sharing(peer))
			require.Empty(r, tr.NVL().Fallback(peer))
		}
		require.Len(r, tr.NetworkPeers(), gpus)
		require.Equal(r, topology.IBGDA, tr.Type((r.Rank+gpus)%r.Size))
	})
}

func TestPartialMeshesAreConnectedPairByPair(t *testing.T) {
	offTheSwitch := stub.HGX(1)
	offTheSwitch.Hosts[0].GPUs[5].SwitchLinks = 0
	for name, m := range shortCases(map[string]stub.Machine{
		"cube mesh": stub.CubeMesh(), "bridged pairs": stub.BridgedPairs(), "one GPU off the switch": offTheSwitch, "PCIe": stub.PCIe(3),
	}, "bridged pairs", "PCIe") {
		t.Run(name, func(t *testing.T) {
			host := m.Hosts[0]
			newCluster(t, m).fill(len(host.GPUs), 0).exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
				require.Empty(r, tr.Demotions())
				for _, peer := range others(r) {
					require.Equal(r, host.PeerAccess(r.Rank, peer), tr.Connected(peer), tr.Reason(peer))
					require.Equal(r, host.NativeAtomics(r.Rank, peer), tr.Plan().Pair(r.Rank, peer).Atomics)
				}
			})
		})
	}
}

func TestRanksThatEachSeeOneGPU(t *testing.T) {
	testenv.FullRunOnly(t)
	for _, nvml := range []bool{true, false} {
		t.Run(fmt.Sprint("NVML ", nvml), func(t *testing.T) {
			c := newCluster(t, stub.BridgedPairs())
			for rank := range 4 {
				c.place(0, rank, fmt.Sprint(rank))
			}
			if !nvml {
				c.hosts[0].WithoutNVML()
			}
			c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
				require.Zero(r, tr.Device().Info().Ordinal)
				require.Equal(r, []int{r.Rank ^ 1}, tr.NVLPeers())
				if nvml {
					require.Empty(r, tr.Demotions())
				} else {
					requireDemoted(r, tr, "cannot map rank", [2]int{0, 2}, [2]int{0, 3}, [2]int{1, 2}, [2]int{1, 3})
				}
			})
		})
	}
}

func TestReorderedAndSharedGPUs(t *testing.T) {
	c := newCluster(t, stub.BridgedPairs())
	c.place(0, 0, "2,1")
	c.place(0, 1, "2,1")
	c.place(0, 0, c.Hosts[0].GPUs[3].UUID[:12])
	c.place(0, 1)
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		peer := (r.Rank + 2) % 4
		require.Equal(r, []int{peer}, tr.NVLPeers())
		require.Equal(r, []topology.Link{topology.LinkNVLink, topology.LinkSameGPU}[r.Rank%2], tr.Link(peer))
	})
}

func TestRanksOfOneProcessShareDirectly(t *testing.T) {
	c := newCluster(t, stub.HGX(1))
	together := c.Process(0)
	for _, gpu := range []int{0, 0, 1} {
		c.placeIn(together, 0, gpu)
	}
	c.place(0, 2)
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		for _, peer := range others(r) {
			require.Equal(r, []nvl.Sharing{nvl.Direct, nvl.FD}[max(r.Rank, peer)/3], tr.NVL().Sharing(peer), tr.Reason(peer))
		}
	})
}

func TestIsolatedContainersOfOneMachine(t *testing.T) {
	c := newCluster(t, stub.HGX(1)).fill(3, 0)
	apart := stubhost.New(t, c.Hosts[0]) // with a /dev/shm of its own
	apart.Link("/proc/self/ns/net", "net:[4026532999]")
	apart.Remove("/dev/shm")
	c.ranks[2].host = apart
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		require.Equal(r, [][]int{{1}, {0}, nil}[r.Rank], tr.NVLPeers())
		require.Contains(r, tr.Reason(tr.NetworkPeers()[0]), "same host, but the processes cannot share memory")
	})
}

func TestTwoNVL72Racks(t *testing.T) {
	testenv.FullRunOnly(t)
	const perRack = 12
	next := stub.HostsPerRack
	c := newCluster(t, stub.NVL72(2)).fill(4, 0, 1, next-1, next, next+1, 2*next-1)
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		first := r.Rank / perRack * perRack
		require.Equal(r, span(first, first+perRack), tr.NVL().Ranks())
		require.Contains(r, tr.Reason((r.Rank+perRack)%r.Size), "different NVLink clusters")
		for _, peer := range tr.NVLPeers() {
			want := []any{topology.LinkMNNVL, nvl.Fabric}
			if peer/4 == r.Rank/4 {
				want = []any{topology.LinkNVLink, nvl.FD}
			}
			require.Equal(r, want, []any{tr.Link(peer), tr.NVL().Sharing(peer)})
		}
	})
}

func TestDomainsOfUnequalSizeInOneJob(t *testing.T) {
	sizes := shortOr([]int{1, 2, 5}, []int{1, 3, 7, 72})
	c := newCluster(t, stub.NVL72(len(sizes)))
	var domains []int // by rank: the domains take turns, so that no NVL rank equals its global one
	for gpu := range slices.Max(sizes) {
		for rack, size := range sizes {
			if gpu < size {
				c.place(rack*stub.HostsPerRack+gpu/4, gpu%4)
				domains = append(domains, rack)
			}
		}
	}
	for _, p := range c.ranks {
		p.CopyAtOnce()
	}
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		require.Equal(r, sizes[domains[r.Rank]], tr.NVLSize())
		for _, peer := range tr.NVLPeers() {
			require.Equal(r, domains[r.Rank], domains[peer])
		}
	})
}

func TestDefaultMemoryForEachPeer(t *testing.T) {
	const limit = 8 << 20
	job := ranktest.Job{Ranks: 4}
	ranktest.Run(t, job, func(r *ranktest.Rank) {
		tr := r.Transport()
		peers := verifyTables(r, tr)
		mapped := tr.NVLPeers()
		require.Len(r, mapped, 3)
		for i, rank := range mapped[1:] {
			before := peers[mapped[i]]
			require.Less(r, before.Inbox, before.State)
			require.Less(r, before.State, peers[rank].Inbox, "an inbox and its state lie before the next")
			require.LessOrEqual(r, peers[rank].Inbox-before.Inbox, uint64(limit))
		}
	})
}

func TestOneSharedAllocationForEachRank(t *testing.T) {
	c := newCluster(t, stub.HGX(1)).fill(4, 0)
	c.run(func(r *ranktest.Rank) {
		r.Transport()
		count := func(name string) int {
			return len(slices.DeleteFunc(c.ranks[r.Rank].Calls(), func(call string) bool { return call != name }))
		}
		require.Equal(r, []int{1, 3}, []int{count("cuMemCreate"), count("cuMemImportFromShareableHandle")})
	})
}

// confine adds ranks for the first GPUs of the given hosts, each in a cgroup that has only its GPU. It returns rank 0's log.
func (c *cluster) confine(gpus int, hosts ...int) *bytes.Buffer {
	for _, host := range hosts {
		for gpu := range gpus {
			c.place(host, 0, fmt.Sprint(gpu))
			p := c.ranks[len(c.ranks)-1]
			p.host = stubhost.New(c.t, c.Hosts[host])
			p.host.Confine(gpu)
			p.Confine()
		}
	}
	return c.logOfFirst()
}

func (c *cluster) logOfFirst() *bytes.Buffer {
	log := new(bytes.Buffer)
	c.ranks[0].config.Logger = slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn}))
	return log
}

func TestRanksConfinedToTheirGPUsAreToldWhatThatCosts(t *testing.T) {
	c := newCluster(t, stub.HGX(1))
	log := c.confine(2, 0)
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		require.Empty(r, tr.NVLPeers())
		require.Contains(r, tr.Reason(1-r.Rank), "a container or cgroup hides rank 1's GPU from rank 0")
	})
	require.Regexp(t, `^[^\n]*level=WARN .*container or cgroup.*--gpus-per-node.* peers=\[1\]\n$`, log.String())
}

func TestConfinedRanksOfARackLoseOnlyTheirOwnHost(t *testing.T) {
	c := newCluster(t, stub.NVL72(1))
	log := c.confine(2, 0, 1)
	c.exchange(func(r *ranktest.Rank, tr *transport.MultiPeerTransport) {
		requireDemoted(r, tr, "CUDA error 101.*container or cgroup", [2]int{0, 1}, [2]int{2, 3})
		require.Equal(r, [][]int{{0, 2}, {1, 3}}, tr.World().Domains())
	})
	require.Regexp(t, `^[^\n]*level=WARN .*--gpus-per-node.*\n$`, log.String())
	require.NotContains(t, log.String(), "IMEX")
}

func TestConfidentialComputingGetsAWarning(t *testing.T) {
	m := stub.HGX(1)
	m.Hosts[0].Confidential = true
	c := newCluster(t, m).fill(1, 0)
	log := c.logOfFirst()
	c.run(func(r *ranktest.Rank) { r.New(r.Config()) })
	require.Contains(t, log.String(), "confidential computing")
}

func TestAFaultOverNVLinkSaysThatShrinkCannotHelp(t *testing.T) {
	for _, fault := range []cuda.Result{cuda.ErrNVLink, cuda.ErrContained} {
		c := newCluster(t, stub.HGX(1)).fill(2, 0)
		c.run(func(r *ranktest.Rank) {
			tr := r.Transport()
			r.Barrier()
			if r.Rank == 0 {
				// The error is sticky: each later call that needs the context returns it.
				for _, call := range []string{"cuStreamQuery", "cuStreamSynchronize", "cuCtxSynchronize", "cuMemAlloc", "cuMemCreate", "cuMemHostAlloc"} {
					c.ranks[0].Fail(call, 0, fault)
				}
				defer c.ranks[0].Heal()
			}
			_, err := tr.NewWindow(r.Ctx, 64<<20)
			require.Regexp(r, fmt.Sprintf("rank 0.*CUDA error %d.*over NVLink.*Shrink cannot help", int(fault)), err)
			r.Barrier() // Shrink fails the job, which would replace a late rank's error
			if r.Rank == 0 {
				_, _, err = tr.Shrink(r.Ctx, 1)
				require.ErrorContains(r, err, "Shrink cannot help: start it again")
			} else {
				require.NoError(r, tr.Close())
			}
		})
	}
}
