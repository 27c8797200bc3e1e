package rdma_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/stubhost"
	"github.com/multipeer/multipeer/internal/testkit/stubnic"
	"github.com/multipeer/multipeer/nvl"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
	"github.com/multipeer/multipeer/transport/internal/rdma"
)

var kinds = []topology.Transport{topology.IBGDA, topology.Verbs}

// A node is a made-up host with two NICs and no GPU.
type node struct {
	host *stubhost.Host
	nics *stubnic.NICs
}

func newNodes(t *testing.T, count int) (nodes []node) {
	ranktest.SkipOverStandInNICs(t)
	ranktest.NoLeaks(t)
	for _, desc := range stub.HGX(count).Hosts {
		desc.GPUs, desc.NICs = nil, desc.NICs[:2]
		host := stubhost.New(t, desc)
		nodes = append(nodes, node{host, stubnic.Plug(t, host)})
	}
	return nodes
}

// A user is a rank that makes host calls, on the host device.
type user struct {
	*ranktest.Rank
	node
	t *transport.MultiPeerTransport
}

// smallShape has rings of two pages.
var smallShape = layout.Shape{Channels: 2, Signals: 1, Barriers: 1, StagingBytes: 40 << 10}

func smallConfig(options ibgda.Options, networks ...topology.Transport) transport.Config {
	return transport.Config{
		Channels: smallShape.Channels, Signals: smallShape.Signals, Barriers: smallShape.Barriers, StagingBytes: smallShape.StagingBytes,
		RDMA: options, Topology: topology.Settings{Networks: networks}, Logger: slog.New(slog.DiscardHandler), OnFailure: transport.ReturnError,
	}
}

// runUsers runs a rank on each node. Ranks are hosts of their own even where a node is repeated.
func runUsers(t *testing.T, nodes []node, config transport.Config, body func(*user)) {
	job := ranktest.Job{Ranks: len(nodes), Paths: ranktest.Networked, Config: func(int) transport.Config { return config }}
	ranktest.Run(t, job, func(r *ranktest.Rank) {
		r.Machine = nodes[r.Rank].host
		u := &user{r, nodes[r.Rank], r.Transport()}
		require.NoError(r, u.t.EnableCalls(r.Ctx))
		body(u)
	})
}

func (u *user) do(calls ...transport.Call) {
	u.Helper()
	require.NoError(u, u.t.World().Do(u.Ctx, calls...))
}

func message(from, to, channel, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(from), byte(to), byte(channel)}).Read(data)
	return data
}

func (u *user) buffer(data []byte) *device.Buffer {
	b, err := u.t.Device().Alloc(len(data))
	require.NoError(u, err)
	require.NoError(u, b.Write(0, data))
	return b
}

func (u *user) sendCall(to, channel, size int) transport.Send {
	return transport.Send{Peer: to, Channel: channel, Buffer: u.buffer(message(u.Rank.Rank, to, channel, size)).Ptr(), Bytes: size}
}

func (u *user) recv(from, channel, size int) {
	u.Helper()
	got := make([]byte, size)
	b := u.buffer(got)
	u.do(transport.Recv{Peer: from, Channel: channel, Buffer: b.Ptr(), Bytes: size})
	require.NoError(u, b.Read(0, got))
	require.True(u, bytes.Equal(message(from, u.Rank.Rank, channel, size), got), "from rank %d on channel %d", from, channel)
}

func (u *user) others() (peers []int) {
	for ahead := 1; ahead < u.Size; ahead++ {
		peers = append(peers, (u.Rank.Rank+ahead)%u.Size)
	}
	return peers
}

func TestAPairCostsNothingUntilItIsUsed(t *testing.T) {
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) {
			// With no pool, each ring shows as a region.
			runUsers(t, newNodes(t, 3), smallConfig(ibgda.Options{PoolBytes: 1}, kind), func(u *user) {
				me := u.Rank.Rank
				assert.ElementsMatch(u, u.others(), u.t.SubTransport(u.others()[0]).Peers())
				u.do(transport.Flush{})
				u.Barrier()
				require.Equal(u, 1, u.nics.Live("queue pair"), "only that for the atomics on its own memory")
				u.Barrier()

				switch me {
				case 0:
					u.do(transport.Signal{Peer: 1, Value: 1, Add: true}, transport.Flush{})
				case 1:
					u.do(transport.Consume{Peer: 0})
					u.do(transport.Signal{Peer: 0, Value: 1, Add: true}, transport.Flush{})
				}
				u.Barrier()
				// Under ibgda each channel has one, and the port has one to itself.
				added := map[topology.Transport]int{topology.IBGDA: 3, topology.Verbs: 1}[kind]
				assert.Equal(u, []int{1 + added, 1 + added, 1}[me], u.nics.Live("queue pair"))
				assert.NotContains(u, u.t.Reason(1-me%2), "host memory", "signals need no ring")
				regions := u.nics.Live("region")
				u.Barrier()

				switch me {
				case 0:
					u.do(u.sendCall(1, 1, 100), u.sendCall(1, 1, 100))
				case 1:
					u.recv(0, 1, 100)
					u.recv(0, 1, 100)
				}
				if u.Barrier(); me != 0 {
					assert.Equal(u, 2-me, u.nics.Live("region")-regions, "one ring, at the receiver")
				}
			})
		})
	}
}

func TestAllMeetAllWithThePoolUsedUp(t *testing.T) {
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) {
			nodes := newNodes(t, 4)
			for _, n := range nodes {
				n.host.Arch = "arm64"
				n.nics.Give(stubnic.All, stubnic.LateResults)
			}
			oneRing := smallShape.Pages() * smallShape.PageBytes()
			runUsers(t, nodes, smallConfig(ibgda.Options{DirectQueues: 1, PoolBytes: oneRing}, kind), func(u *user) {
				// Each send ends although no rank receives.
				for _, peer := range u.others() {
					u.do(u.sendCall(peer, 0, u.t.BufferedBytes()), u.sendCall(peer, 1, 8))
				}
				u.Barrier()
				var relayed, overflowed int
				for _, peer := range u.others() {
					u.recv(peer, 0, u.t.BufferedBytes())
					u.recv(peer, 1, 8)
					assert.Equal(u, kind, u.t.Type(peer))
					relayed += strings.Count(u.t.Reason(peer), "proxy posts its requests")
					overflowed += strings.Count(u.t.Reason(peer), "wait in host memory")
				}
				assert.Equal(u, map[topology.Transport]int{topology.IBGDA: 2}[kind], relayed)
				assert.Equal(u, 3, overflowed)

				// These go round each ring several times.
				const long = 300_001
				for i, to := range u.others() {
					from, got := u.others()[u.Size-2-i], make([]byte, long)
					b := u.buffer(got)
					u.do(transport.SendRecv{Send: u.sendCall(to, 0, long), Recv: transport.Recv{Peer: from, Buffer: b.Ptr(), Bytes: long}})
					require.NoError(u, b.Read(0, got))
					require.True(u, bytes.Equal(message(from, u.Rank.Rank, 0, long), got))
				}
				u.Barrier()
			})
		})
	}
}

func TestDirectQueuesAreKeptForNeighbours(t *testing.T) {
	runUsers(t, slices.Repeat(newNodes(t, 1), 4), smallConfig(ibgda.Options{DirectQueues: 2}, topology.IBGDA), func(u *user) {
		if u.Rank.Rank == 0 {
			for _, peer := range []int{2, 3, 1} {
				u.do(transport.Signal{Peer: peer, Value: 1}, transport.Flush{})
				assert.Equal(u, peer == 3, strings.Contains(u.t.Reason(peer), "raise MULTIPEER_IB_DIRECT_QUEUES"), "rank %d", peer)
			}
		}
		u.Barrier()
	})
}

func TestRDMAStandsInForAMappingOnceOtherPairsHaveTriedItsPorts(t *testing.T) {
	n := newNodes(t, 1)[0]
	config := smallConfig(ibgda.Options{}, topology.IBGDA)
	config.Sharing = []nvl.Sharing{nvl.FD}
	ranktest.Run(t, ranktest.Job{Ranks: 4, Paths: ranktest.Mixed, Config: func(int) transport.Config { return config }}, func(r *ranktest.Rank) {
		const size = 5000
		r.Machine = n.host
		u, peer := &user{r, n, r.Transport()}, r.Rank^1
		require.NoError(r, u.t.EnableCalls(r.Ctx))
		require.Equal(r, topology.NVL, u.t.Type(peer))
		buffer, err := u.t.Device().AllocHost(2 * size) // which has no descriptor
		require.NoError(r, err)
		copy(buffer.Bytes(), message(r.Rank, peer, 0, size))
		w, err := u.t.Register(r.Ctx, buffer.Ptr(), 2*size)
		require.NoError(r, err)
		require.Zero(r, w.PeerPtr(peer))
		u.do(transport.Put{Peer: peer, Dst: w, DstOffset: size, Src: w, Bytes: size}, transport.Barrier{})
		require.NoError(r, w.Free(r.Ctx))
		assert.True(r, bytes.Equal(message(peer, r.Rank, 0, size), buffer.Bytes()[size:2*size]))
	})
}

func TestARankWithoutDescriptorsIsAtFault(t *testing.T) {
	runUsers(t, newNodes(t, 2), smallConfig(ibgda.Options{}, topology.Verbs), func(u *user) {
		if u.Barrier(); u.Rank.Rank == 0 {
			var limit syscall.Rlimit
			require.NoError(u, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
			send := u.sendCall(1, 0, 100)
			u.do(transport.Flush{}) // makes the stream
			require.NoError(u, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
			_ = u.t.World().Do(u.Ctx, send, transport.Flush{})
			<-u.t.Done()
			require.NoError(u, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
		}
		<-u.t.Done()
		var fault *transport.Fault
		require.ErrorAs(u, u.t.Err(), &fault)
		assert.Zero(u, fault.Rank)
		require.ErrorContains(u, fault, "ulimit -n")
		u.Barrier()
	})
}

func TestARankThatCannotConnectIsAtFaultAndSaysWhy(t *testing.T) {
	for name, c := range sample(map[string]struct {
		call string
		rank int
	}{
		"a queue pair of the callee": {"ibv_create_qp", 1},
		"a queue pair of the caller": {"ibv_create_cq", 0},
		"a ring":                     {"ibv_reg_mr_iova2", 1},
	}) {
		for _, kind := range kinds {
			t.Run(fmt.Sprint(kind, ", ", name), func(t *testing.T) {
				runUsers(t, newNodes(t, 2), smallConfig(ibgda.Options{PoolBytes: 1}, kind), func(u *user) {
					if u.Rank.Rank == c.rank {
						u.host.Write("/proc/self/limits", "Max locked memory  65536  65536")
						u.nics.Fail(c.call, 0, syscall.ENOMEM)
					}
					var call transport.Call = u.sendCall(1, 0, 100)
					if u.Barrier(); u.Rank.Rank == 1 {
						call = transport.Recv{Buffer: u.buffer(make([]byte, 100)).Ptr(), Bytes: 100}
					}
					var fault *transport.Fault
					require.ErrorAs(u, u.t.World().Do(u.Ctx, call), &fault)
					assert.Equal(u, c.rank, fault.Rank)
					assert.ErrorContains(u, fault, errmsg.FixLockedMemory)
				})
			})
		}
	}
}

func TestARankAtRestStaysWithinItsMemory(t *testing.T) {
	const hostRanks = 8
	options, err := ibgda.Options{}.WithEnv()
	require.NoError(t, err)
	shape := layout.DefaultShape()
	// Each rank of the host has an inbox and state, and a link for atomics, which is far under 1 MiB.
	onHost := hostRanks * (shape.InboxBytes() + shape.StateBytes() + 1<<20)
	for ranks, most := range map[int]int{1024: 256 << 20, 16384: 512 << 20} {
		for _, kind := range kinds {
			tables := 3 * ranks * int(unsafe.Sizeof(layout.Peer{}))
			total := onHost + tables + rdma.RestingBytes(kind, options, shape, ranks, ranks-hostRanks)
			t.Logf("%s at %d ranks: %d MiB", kind, ranks, total>>20)
			assert.LessOrEqual(t, total, most)
		}
	}
}
