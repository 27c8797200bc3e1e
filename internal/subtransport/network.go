package subtransport

import (
	"context"
	"encoding/json"

	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/topology"
)

// A Network connects peers through queues. It is [Pairwise], [Pooled] or both. None of its calls is collective,
// and all may run at the same time.
type Network interface {
	// Register opens a buffer to the requests of every peer. Kernels may be running.
	Register(queue.Buffer) (Registration, error)

	// Close stops the proxy, and releases what the peers share. It comes after that of links, spaces and registrations.
	Close() error
}

// A Relaxer is a network that moves data faster through a second registration of a buffer, which serves no atomics.
type Relaxer interface {
	// RegisterData returns that registration, or nil if the first must serve for data too. Settling the first settles both.
	RegisterData(queue.Buffer) Registration
}

// A Pairwise network gives a pair queues and rings of its own. The transport brings the two ranks together in
// Exchange, and gives their links a [PairConn].
type Pairwise interface {
	Network

	// NewLink makes all that a link needs of the GPU's driver. All links are made before the first Register.
	NewLink(route *Route) (Link, error)
}

// A Pooled network needs no handshake and next to no memory for a pair until the pair's first request. Its proxy
// serves one [queue.Shared]. That first request must need no call to the GPU's driver.
type Pooled interface {
	Network

	// NewSpace makes a space's pairs. Members may send to it from then on.
	NewSpace(queue.Spec) (Space, error)
	// Add makes a peer one of those that the sub-transport lists.
	Add(peer int)

	// Region and Executors are as those of a [Link], for any peer.
	Region(peer int, local Registration, remote json.RawMessage) (layout.Region, error)
	Executors(peer int) [2]topology.Executor

	// Drain is [Link.Drain] for the peers that chosen picks. An error names the peer.
	Drain(ctx context.Context, chosen func(peer int) bool) error
	// Leave stops serving peers and kernels. It comes before the spaces and registrations are closed for good, so
	// that a peer's last put finds the rank gone, and not a bad key.
	Leave()
}

// A Repairer is a network that makes its connections again after an outage.
type Repairer interface {
	// AwaitRepairs returns when each connected peer has answered or is gone, or when ctx ends.
	AwaitRepairs(ctx context.Context)
}

// A Fabric is a network whose pairs may be pairwise or pooled. It can fail between some ranks and work between others,
// so in Exchange each pooled pair must pass Try, or be inferred from the trials of others, before it is joined.
type Fabric interface {
	Pairwise
	Pooled

	// Try is called by both ends at the same time, as [Link.Connect] is. It leaves no connection.
	Try(ctx context.Context, route Route, conn PairConn) error
	// Survey returns what the rank's trials have shown. It goes to all ranks, so it is short.
	Survey() json.RawMessage
	// Infer takes the surveys by rank, and returns the routes that need a trial. Both ends come to the same answer.
	Infer(surveys []json.RawMessage, routes []Route) (untried []Route, err error)

	// Shortage says how a pooled peer is served if this rank has run out of something, as a suffix for its reason.
	Shortage(peer int) string
}

// A Space is one rank's pairs of a handle, as a [Pooled] network knows them.
type Space interface {
	// Describe returns what any member needs to reach the space, the rank's address included.
	Describe() json.RawMessage
	// Join lets kernels reach a member, given what its Describe returned. It needs nothing of that member.
	Join(peer int, theirs json.RawMessage) error
	Pairs() *queue.Pairs
	// Close frees the pairs, whose kernels have ended. What members still send to them is dropped.
	Close() error
}

// A Route is the plan for a link.
type Route struct {
	// Peer may be the rank itself, whose link then leads to its own memory.
	Peer int
	Pair topology.Pair
	// Facts are the peer's.
	Facts *topology.Facts

	// AtomicsOnly asks for the least link that can carry atomics. It does not make the peer one of the
	// sub-transport's, and the pair may have other links beside it.
	AtomicsOnly bool
	// StandsIn is set for a mapped peer, which needs the network only for memory that it cannot map.
	StandsIn bool
	// NIC, if it is set, is the only one at which this end may be.
	NIC string
}

// Shape returns the size of the link's memory.
func (r *Route) Shape(job *Job) layout.Shape {
	if r != nil && r.AtomicsOnly {
		return layout.AtomicShape()
	}
	return job.Shape
}

// A Link is one end of a connection between two ranks.
type Link interface {
	// Connect is called once, by both ends at the same time. It ends with [queue.Memory.Describe], and
	// the link then serves requests in both directions.
	//
	// An error needs no Swap of its own: the transport tells the other end, whose Swap then fails, and
	// the pair moves to its next network. A link that failed only needs closing.
	Connect(ctx context.Context, route Route, conn PairConn) error

	// Executors says what carries out the atomics that arrive through the link: at this end, and then at
	// the peer's. It is valid after Connect, and gives no Reason.
	Executors() [2]topology.Executor

	// Memory returns the inbox, outbox and state.
	Memory() *queue.Memory

	// Region pairs a registration of this network with the peer's, as its Describe gave it. Either may be
	// nil, and its half of the region is then zero.
	Region(local Registration, remote json.RawMessage) (layout.Region, error)

	// Drain returns when all that kernels had queued before the call has reached the peer, or with an
	// error when it cannot. It has then taken effect, but see [Settler]. The rank's kernels have ended, but
	// later ones may use the link.
	Drain(ctx context.Context) error

	// Close stops all access to the link's memory, and frees it. The rank's kernels have ended.
	Close() error
}

// A PairConn joins the two ends of a link while they connect. It is private to them, and encrypted.
type PairConn interface {
	// Swap sends mine and reads the other end's value into theirs, both as JSON. Either may be nil. It
	// returns only after the other end has called it too, so it is also a barrier. A rank that is its own
	// peer gets its own value back. After an error, Connect must return.
	Swap(mine, theirs any) error
	// Agree is Swap for a step that may have failed. If either end gives a localErr, both get the same error, for
	// which control.InStep is true, and they may go on. After any other error, Connect must return.
	Agree(mine, theirs any, localErr error) error
}

// A Registration is a buffer that a network may read and write.
type Registration interface {
	// Describe returns what any peer needs to reach the buffer. It goes to all ranks, so it is short.
	Describe() json.RawMessage
	// Close returns when the network can no longer touch the buffer, whatever peers send.
	Close() error
}

// A Partial is a [Registration] that can have succeeded although its network cannot reach the buffer, because no peer is
// known to need that.
type Partial interface {
	// OutOfReach returns why requests for the buffer will fail, or nil.
	OutOfReach() error
}

// A Settler is a [Registration] whose network may still be storing into the buffer after [Link.Drain].
type Settler interface {
	// Settle returns when the buffer shows all that any rank had drained before the call. A rank makes one
	// such call at a time.
	Settle(ctx context.Context) error
}
