package rdma_test

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/testkit/devicetest"
	"github.com/multipeer/multipeer/internal/testkit/linktest"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/stubhost"
	"github.com/multipeer/multipeer/internal/testkit/stubnic"
	"github.com/multipeer/multipeer/topology"
)

// A player plays one rank's kernels, on channel 0, so that nothing but the library could call the driver.
type player struct {
	*ranktest.Rank
	peers   []layout.Peer
	posters map[uint64]*linktest.Poster // by the address of their queue
}

func (p *player) remote(peer int) *layout.Remote {
	return at[layout.Remote](p.peers[peer].State + layout.RemoteOffset)
}

func (p *player) listed(peer int) uint64 {
	return p.remote(peer).Queues + uint64(p.remote(peer).FirstQueue)*uint64(unsafe.Sizeof(layout.Queue{}))
}

func (p *player) do(address uint64, peer int, requests ...queue.Request) {
	p.Helper()
	if p.posters[address] == nil {
		p.posters[address] = &linktest.Poster{Queue: *at[layout.Queue](address)}
	}
	k := &kernel{Poster: p.posters[address]}
	var last uint16
	for i, r := range requests {
		if r.Signalled = i == len(requests)-1; k.Shared {
			r.Peer = int32(peer)
		}
		last = k.Post(r)
	}
	k.ring(last, requests[len(requests)-1].Op)
	index, why, err := k.Await(p.Ctx)
	require.NoError(p, err)
	require.Equal(p, []int{int(last), 0}, []int{int(index), int(why)})
}

func (p *player) box(peer, offset int) uint64 {
	return p.peers[peer].Inbox + uint64(smallShape.StreamBoxOffset(0)+offset)
}

// send writes a word to the start of the peer's ring. It reports whether it has used a doorbell.
func (p *player) send(peer int, word uint64) (direct bool) {
	remote, own := p.remote(peer), p.listed(peer)
	p.do(own, peer, queue.Request{Op: queue.Attach, RemoteKey: remote.FetchKey, Length: 1})
	if remote.Binding != 0 {
		p.do(own, peer, queue.Request{Op: queue.Bind, Length: 1})
		if binding := at[atomic.Uint64](remote.Binding).Load(); binding != layout.BoundToProxy {
			own = binding &^ (layout.Align - 1)
		}
	}
	ring, keys := at[[2]uint64](p.box(peer, layout.PeerRingOffset)), remote.Inbox.Keys[0]
	write := queue.Request{Op: queue.Write, Inline: true, Length: 8, Remote: ring[0], RemoteKey: uint32(ring[1])}
	binary.NativeEndian.PutUint64(write.Data[:], word)
	p.do(own, peer, write, queue.Request{
		Op: queue.FetchAdd, Length: 8, Operand: 8, Local: p.peers[peer].Outbox, LocalKey: keys.Local,
		Remote: remote.Inbox.Remote + uint64(smallShape.PageWordsOffset(0, 0)), RemoteKey: keys.Remote,
	})
	return p.posters[own].Doorbell != 0
}

// recv returns that word, and whether it had to be fetched.
func (p *player) recv(peer int) (word uint64, fetched bool) {
	require.EqualValues(p, 8, *at[uint64](p.peers[peer].Inbox + uint64(smallShape.PageWordsOffset(0, 0))))
	if ring := *at[uint64](p.box(peer, layout.OwnRingOffset)); ring != 0 {
		return *at[uint64](ring), false
	}
	q := at[layout.Queue](p.listed(peer))
	p.do(p.listed(peer), peer, queue.Request{
		Op: queue.Fetch, Length: 8, Remote: uint64(smallShape.HeaderBytes()), RemoteKey: p.remote(peer).FetchKey, Local: q.Slots, LocalKey: q.SlotKey,
	})
	return *at[uint64](q.Slots), true
}

// A driver call can wait for the program's own, which can wait for the kernel that needs the pair.
func TestFirstContactNeedsNoCallToTheGPUsDriver(t *testing.T) {
	for kind, trait := range map[topology.Transport]stubnic.Trait{topology.IBGDA: stubnic.LateResults, topology.Verbs: stubnic.ReorderingGPU} {
		t.Run(string(kind), func(t *testing.T) {
			const ranks = 4
			ranktest.NoLeaks(t)
			cluster := stub.Start(t, stub.HGX(ranks))
			var nodes [ranks]node
			var drivers [ranks]*stub.Process
			var devices [ranks]*device.Device
			for i, desc := range cluster.Hosts {
				desc.NICs = desc.NICs[:1]
				nodes[i].host, drivers[i] = stubhost.New(t, desc), cluster.Process(i)
				nodes[i].nics = stubnic.Plug(t, nodes[i].host)
				nodes[i].nics.Give(stubnic.All, trait)
				if nodes[i].nics.Give(stubnic.All, stubnic.Hoarding); trait == stubnic.ReorderingGPU {
					drivers[i].ReorderWrites()
				}
				devices[i] = devicetest.Stub(t, drivers[i], device.Options{})
			}
			ranktest.Run(t, ranktest.Job{Ranks: ranks}, func(r *ranktest.Rank) {
				config := smallConfig(ibgda.Options{DirectQueues: 2, PoolBytes: smallShape.Pages() * smallShape.PageBytes()}, kind)
				config.Device, r.Machine = devices[r.Rank], nodes[r.Rank].host
				tr := r.New(config)
				require.NoError(r, tr.Exchange(r.Ctx))
				handle, err := tr.DeviceHandle()
				require.NoError(r, err)
				table := (*layout.Handle)(unsafe.Pointer(&handle)).Peers
				p := &player{r, unsafe.Slice(at[layout.Peer](table), ranks), map[uint64]*linktest.Poster{}}
				peers, before := (&user{Rank: r}).others(), drivers[r.Rank].Calls()
				r.Barrier()

				counts := map[string]int{}
				for _, peer := range peers {
					if p.send(peer, uint64(100*r.Rank+peer+1)) {
						counts["direct"]++
					}
				}
				r.Barrier()
				for _, peer := range peers {
					word, fetched := p.recv(peer)
					if assert.EqualValues(r, 100*peer+r.Rank+1, word); fetched {
						counts["fetched"]++
					}
				}
				r.Barrier()
				assert.Equal(r, before, drivers[r.Rank].Calls())
				assert.Equal(r, map[topology.Transport]int{topology.IBGDA: 2}[kind], counts["direct"])
				assert.Equal(r, 2, counts["fetched"])
				mappings := slices.DeleteFunc(before, func(call string) bool { return call != "cuMemHostRegister" })
				assert.LessOrEqual(r, len(mappings), 2, "the rings of all queue pairs lie in the arena")
				r.Barrier()
			})
		})
	}
}
