package queue

import (
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
)

// A Syndrome says why a request failed, in the numbers of mlx5.
type Syndrome uint8

// The syndromes that a proxy reports.
const (
	LocalLength     Syndrome = 0x01
	BadRequest      Syndrome = 0x02
	LocalProtection Syndrome = 0x04
	Flushed         Syndrome = 0x05 // an earlier request had failed
	RemoteInvalid   Syndrome = 0x12
	RemoteAccess    Syndrome = 0x13
	RemoteOperation Syndrome = 0x14
	NoAnswer        Syndrome = 0x15
)

// The opcodes of a completion.
const (
	completionDone    = 0
	completionError   = 13
	completionInvalid = 15
)

// A ring's memory starts with its two records. Kernels write both, and the proxy polls only the
// first, so each has a cache line of its own.
const recordsBytes = 2 * layout.Align

// lastNumber numbers the rings of the process, so that an error names exactly one.
var lastNumber atomic.Uint32

// A Ring is a queue pair in pinned memory, whose consumer is a proxy. One goroutine at a time may take
// requests, and one at a time may write completions. Neither allocates.
type Ring struct {
	queue       layout.Queue
	doorbell    *atomic.Uint32 // word 1 of the record
	requests    [][BlockBytes]byte
	completions [][BlockBytes]byte
	everyAtomic bool // see [layout.Remote.EveryAtomic]

	taken     atomic.Uint32 // counts requests
	completed uint32        // counts completions
}

// Rings are rings that share one allocation.
type Rings struct {
	All    []*Ring
	buffer *device.Buffer
}

// NewRings allocates count rings of depth requests each.
func NewRings(dev *device.Device, count, depth int) (*Rings, error) {
	if depth < layout.MinQueueDepth || depth > layout.MaxQueueDepth || depth&(depth-1) != 0 {
		return nil, fmt.Errorf("a queue of %d requests: use a power of two from %d to %d", depth, layout.MinQueueDepth, layout.MaxQueueDepth)
	}
	each := ringBytes(depth)
	buffer, err := dev.AllocHost(count * each)
	if err != nil {
		return nil, fmt.Errorf("cannot allocate %d queues in pinned memory: %w", count, err)
	}
	rings := &Rings{buffer: buffer}
	for at := 0; at < buffer.Size(); at += each {
		rings.All = append(rings.All, newRing(buffer.Bytes()[at:at+each], uint64(buffer.Ptr().Add(at)), depth))
	}
	return rings, nil
}

func ringBytes(depth int) int { return recordsBytes + 2*depth*BlockBytes }

// Queues describes the rings to kernels, all on rail 0. They make every one of the [layout.Promises], as
// suits a proxy that carries requests out itself. A proxy that hands them to a NIC must clear those that it cannot keep.
func (r *Rings) Queues() []layout.Queue {
	queues := make([]layout.Queue, len(r.All))
	for i, ring := range r.All {
		queues[i] = ring.queue
	}
	return queues
}

// Free releases the rings, which no kernel or proxy may still use. It may be called again.
func (r *Rings) Free() error { return r.buffer.Free() }

func newRing(memory []byte, address uint64, depth int) *Ring {
	blocks := unsafe.Slice((*[BlockBytes]byte)(memory[recordsBytes:]), 2*depth)
	r := &Ring{
		queue: layout.Queue{
			Record: address, CompletionRecord: address + layout.Align,
			Ring: address + recordsBytes, Completions: address + recordsBytes + uint64(depth*BlockBytes),
			Depth: uint32(depth), CompletionDepth: uint32(depth),
			Number:   lastNumber.Add(1) & 0xffffff,
			Promises: layout.Promises{KeepsOrder: true, ShowsResults: true},
		},
		doorbell: wordAt(memory[4:]),
		requests: blocks[:depth], completions: blocks[depth:],
	}
	for i := range r.completions {
		r.completions[i][BlockBytes-1] = completionInvalid << 4
	}
	return r
}

func wordAt(memory []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&memory[0])) }

// Pending counts the requests that are ready and not yet taken. Any goroutine may ask.
func (r *Ring) Pending() int {
	taken := r.taken.Load() // first, or it could pass the record that was read before it
	return int(uint16(bits.ReverseBytes32(r.doorbell.Load()) - taken))
}

// Next takes the next request, if one is ready. An error means that it is malformed: only its Index is
// then valid, and the caller should fail it with [BadRequest].
func (r *Ring) Next(request *Request) (ready bool, err error) {
	if r.Pending() == 0 {
		return false, nil
	}
	index := r.taken.Load()
	err = request.decode(&r.requests[index&(r.queue.Depth-1)], r.queue.Number, uint16(index), r.everyAtomic)
	r.taken.Store(index + 1)
	return true, err
}

// Complete reports that a signalled request, and so every earlier one, is done.
func (r *Ring) Complete(index uint16) { r.complete(index, completionDone, 0) }

// Fail reports that a request, signalled or not, has failed.
func (r *Ring) Fail(index uint16, why Syndrome) { r.complete(index, completionError, why) }

// Flush fails every pending request, as a NIC does once one has failed. It both takes and completes.
func (r *Ring) Flush() {
	for n := r.Pending(); n > 0; n-- {
		r.Fail(uint16(r.taken.Add(1)-1), Flushed)
	}
}

func (r *Ring) nextCompletion() *[BlockBytes]byte {
	return &r.completions[r.completed&(r.queue.CompletionDepth-1)]
}

// complete need not check the consumer index: there is an entry for every slot of the ring, and a
// kernel uses a slot again only after it has consumed a completion that covers it.
func (r *Ring) complete(index uint16, opcode uint32, why Syndrome) {
	entry, lap := r.nextCompletion(), r.completed/r.queue.CompletionDepth
	r.completed++
	entry[55] = byte(why)
	entry[57], entry[58], entry[59] = byte(r.queue.Number>>16), byte(r.queue.Number>>8), byte(r.queue.Number)
	// The last word holds the request's index, a signature, the opcode and the owner bit.
	wordAt(entry[60:]).Store(bits.ReverseBytes32(uint32(index)<<16 | opcode<<4 | lap&1))
}
