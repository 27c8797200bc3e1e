package queue

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
)

const (
	// A set has a queue for each channel, within these limits. Peers start at different queues, so even one
	// channel uses several.
	minSharedQueues = 4
	// MaxSharedQueues is the most queues in a [Shared].
	MaxSharedQueues = 32

	sharedDepth = 1024
)

// Shared is the set of queues through which all of a rank's spaces reach all peers of one proxy. The proxy polls
// these and no others, however many the peers are.
type Shared struct {
	Rings []*SharedRing
	// Slots is the memory that messages are sent from and fetched to. The network registers it.
	Slots Buffer

	rings        *Rings
	slots, state *device.Buffer // the state is the queues, and then each rank's flush marks
	shape        layout.Shape
	promises     layout.Promises
}

func sharedQueues(shape layout.Shape) int {
	return min(max(shape.Channels, minSharedQueues), MaxSharedQueues)
}

func sharedStateBytes(shape layout.Shape, ranks int) int {
	return sharedQueues(shape) * (queueBytes + ranks*marksBytes)
}

// SharedBytes returns how much memory of both kinds NewShared takes.
func SharedBytes(shape layout.Shape, ranks int) int {
	return sharedQueues(shape)*(ringBytes(sharedDepth)+slotsBytes(shape)) + sharedStateBytes(shape, ranks)
}

// NewShared allocates the queues for a job of so many ranks, whose transport has the given shape. The place is that
// of the slots.
func NewShared(dev *device.Device, shape layout.Shape, ranks int, place Placement) (_ *Shared, err error) {
	s := &Shared{shape: shape}
	if s.rings, err = NewRings(dev, sharedQueues(shape), sharedDepth); err != nil {
		return nil, err
	}
	for _, ring := range s.rings.All {
		s.Rings = append(s.Rings, &SharedRing{ring: ring, outcomes: make([]outcome, sharedDepth)})
	}
	if s.slots, s.Slots, err = place.alloc(dev, len(s.Rings)*slotsBytes(shape)); err == nil {
		if s.state, err = dev.Alloc(sharedStateBytes(shape, ranks)); err == nil {
			return s, nil
		}
		err = errors.Join(err, s.slots.Free())
	}
	return nil, errors.Join(fmt.Errorf("no memory for the queues of a proxy: %w", err), s.rings.Free())
}

// Describe tells kernels of the queues, which are all on rail 0. The key is the local one of Slots.
func (s *Shared) Describe(slotKey uint32, promises layout.Promises) error {
	s.promises = promises
	queues := s.rings.Queues()
	for i := range queues {
		q := &queues[i]
		q.Shared, q.Promises = true, promises
		q.Slots, q.SlotBytes, q.SlotKey = uint64(s.Slots.Ptr.Add(i*slotsBytes(s.shape))), uint32(s.shape.PageBytes()), slotKey
	}
	return s.state.Write(0, layout.Bytes(queues...))
}

// OfferEveryAtomic is for a proxy that carries atomics out itself: see [layout.Remote.EveryAtomic]. It comes before Remote.
func (s *Shared) OfferEveryAtomic() {
	for _, ring := range s.rings.All {
		ring.everyAtomic = true
	}
}

// Remote returns how kernels reach a peer through the queues, apart from its Inbox and FetchKey.
func (s *Shared) Remote(peer int) layout.Remote {
	count := len(s.Rings)
	return layout.Remote{
		Queues: uint64(s.state.Ptr()), Marks: uint64(s.state.Ptr().Add(count * (queueBytes + peer*marksBytes))),
		QueueCount: uint32(count), FirstQueue: uint32(peer % count), Promises: s.promises, EveryAtomic: s.rings.All[0].everyAtomic,
	}
}

// Free releases the queues, which no kernel or proxy may still use. It may be called again.
func (s *Shared) Free() error { return errors.Join(s.rings.Free(), s.slots.Free(), s.state.Free()) }

// A SharedRing is a [Ring] whose requests go to many peers, and so finish in any order. It completes them in the
// ring's order. One goroutine at a time may use it, and no call allocates.
type SharedRing struct {
	ring      *Ring
	outcomes  []outcome // by index
	completed uint16
	failed    bool
}

type outcome struct {
	peer                int32
	signalled, finished bool
	why                 Syndrome
}

func (r *SharedRing) outcome(index uint16) *outcome {
	return &r.outcomes[int(index)&(len(r.outcomes)-1)]
}

// Pending counts the requests that are ready and not yet taken.
func (r *SharedRing) Pending() int { return r.ring.Pending() }

// Next is [Ring.Next]. Every request that it takes must be given to Finish, a malformed one too.
func (r *SharedRing) Next(request *Request) (ready bool, err error) {
	if ready, err = r.ring.Next(request); ready {
		*r.outcome(request.Index) = outcome{peer: request.Peer, signalled: request.Signalled}
	}
	return ready, err
}

// Finish notes that a request is done, or has failed if why is not 0. Once a failure is reported to kernels, so is
// one for every later request.
func (r *SharedRing) Finish(index uint16, why Syndrome) {
	o := r.outcome(index)
	o.finished, o.why = true, why
	for o = r.outcome(r.completed); o.finished; o = r.outcome(r.completed) {
		switch {
		case r.failed:
			r.fail(o.peer, Flushed)
		case o.why != 0:
			r.fail(o.peer, o.why)
		case o.signalled:
			r.ring.Complete(r.completed)
		}
		o.finished = false
		r.completed++
	}
}

func (r *SharedRing) fail(peer int32, why Syndrome) {
	const peerAt = 32
	binary.NativeEndian.PutUint32(r.ring.nextCompletion()[peerAt:], uint32(peer))
	r.ring.Fail(r.completed, why)
	r.failed = true
}
