// Package ibgda is the sub-transport to peers behind RDMA NICs. Kernels write the same work requests
// for both of its types:
//
//   - [topology.IBGDA]: they write into the rings of an mlx5 NIC's queue pairs, and ring its doorbell.
//     Where the GPU's driver forbids the latter, a CPU thread rings for them.
//   - [topology.Verbs]: they write into rings in pinned memory, and a CPU thread, the proxy, posts the
//     requests to any NIC that has reliable connections and atomics.
//
// Either way the NICs move the data straight between the ranks' device memory. Package transport
// makes the sub-transports; programs give it [Options] and may ask a [Transport] about its peers.
package ibgda

import (
	"maps"
	"slices"
	"sync"

	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/topology"
)

// A Transport tells of the peers that one type of RDMA connects. It is safe for concurrent use, also
// after its transport is closed.
type Transport struct {
	kind topology.Transport

	mu    sync.Mutex
	rails map[int][]Rail // by peer
}

// A Rail is a pair of ports that connects two ranks.
type Rail struct {
	NIC, PeerNIC topology.Port
}

// New is for package transport. Kind is [topology.IBGDA] or [topology.Verbs].
func New(job *subtransport.Job, kind topology.Transport, o Options) (*Transport, subtransport.Network, error) {
	t := &Transport{kind: kind, rails: map[int][]Rail{}}
	n, err := newNetwork(job, t, o)
	if err != nil {
		return nil, nil, err
	}
	return t, n, nil
}

// Type returns [topology.IBGDA] or [topology.Verbs].
func (t *Transport) Type() topology.Transport { return t.kind }

// Peers returns the connected ranks, in ascending order. The rank itself is one if it has a queue to
// its own memory.
func (t *Transport) Peers() []int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.rails))
}

// Rails returns the ports that connect a peer, or nil. The first are the planned ones, unless those
// failed their trial.
func (t *Transport) Rails(peer int) []Rail {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.rails[peer])
}

func (t *Transport) connected(peer int, rails []Rail) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.rails[peer] = rails
}
