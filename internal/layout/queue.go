package layout

import (
	"structs"
	"sync/atomic"
)

// A kernel reaches a network peer by writing mlx5 work requests into a queue. For such a peer
// [Peer.Queued] is set, and
//
//   - Peer.Inbox is registered memory that the peer writes, reads and adds to through its queues.
//     It has [Shape.HeaderBytes], and its rings follow if they are [RingsResident];
//   - Peer.Outbox has [OutboxBytes] of registered memory, where the results of flushes and atomics land;
//   - Peer.State holds a [Remote] at [RemoteOffset].
//
// Inbox, outbox and a queue's slots may be device or pinned memory. State, [FlushMarks] and the [Queue] structs
// are device memory.
//
// Whoever consumes a queue, NIC or proxy, must keep these rules. Kernels rely on nothing else, unless the
// queue's [Promises] say so.
//
//   - Every request is one 64-byte block: a write (with one data segment, or 1 to 28 inline bytes),
//     a read, a fetch-add or a compare-swap, or one that [Remote.EveryAtomic] allows. None is empty or longer than [MaxRequestBytes].
//     A shared queue may also get requests to the proxy itself, and its requests hold their peer's rank as immediate data. There the
//     rules of order hold among the requests to one peer, and a failed completion has that rank in bytes 32 to 35.
//   - Requests up to the index in word 1 of the doorbell record (big-endian, low 16 bits) are ready.
//     The last of them is signalled.
//   - A write becomes visible at the peer without any further request, but at any time. Its bytes may
//     land in any order, before those of earlier writes, and before earlier reads and atomics.
//   - A read or an atomic looks at the peer's memory only after all earlier writes and atomics of its
//     queue are visible there.
//   - A fenced request does not start until all earlier reads and atomics of its queue have ended, and neither
//     does any later request.
//   - An aligned inline write of 4 or 8 bytes is one atomic store, unless a shared queue gets it with the flag for
//     a solicited event. Atomics are in host byte order, and atomic among the queues of one rail.
//   - Completions come in order, for signalled requests and for errors. Each covers all earlier requests.
//     Of a write it says only that the source may be reused, so a kernel flushes with a read. Of a read
//     or an atomic it says that the peer has carried it out.
//   - The results of reads and atomics are visible to the kernel once a later fenced write with a data
//     segment is complete.
//   - A completion's last byte, which holds opcode and owner bit, is written last. Unused entries
//     start with opcode 15.
const (
	// RemoteOffset is where the [Remote] stands in a queued peer's state.
	RemoteOffset = 16
	// OutboxBytes is the size of a queued peer's outbox.
	OutboxBytes = 384
	// QueueSlots is how many slots a queue has for the steps of messages.
	QueueSlots = 5
	// MaxRails is the most pairs of NICs that may connect two ranks.
	MaxRails = 4
	// MinQueueDepth and MaxQueueDepth bound [Queue.Depth].
	MinQueueDepth = 16
	MaxQueueDepth = 1 << 15
	// MaxRequestBytes is the size at which a kernel splits a put or get.
	MaxRequestBytes = 1 << 30
)

// Keys are a rail's keys, in host byte order, to this rank's memory and to the peer's.
type Keys struct {
	_             structs.HostLayout
	Local, Remote uint32
}

// Region is a pair of registered buffers: a window's parts here and at one peer, or the outbox and
// the peer's inbox. Requests name the local one by the address at which kernels see it.
type Region struct {
	_      structs.HostLayout
	Remote uint64 // the peer's buffer, as its NIC or proxy knows it; 0 if there is none
	Keys   [MaxRails]Keys
}

// Promises are what a queue's consumer does beyond the rules. Each saves the kernels some requests.
type Promises struct {
	_ structs.HostLayout
	// KeepsOrder says that an inline write becomes visible only after all earlier writes and atomics of its
	// queue. Counters and flags are then plain writes, and not fetch-adds or writes behind a read.
	KeepsOrder bool
	// ShowsResults says that the result of a read or an atomic is visible to the kernel once it is complete.
	ShowsResults bool
}

// And returns what both promise.
func (p Promises) And(other Promises) Promises {
	return Promises{KeepsOrder: p.KeepsOrder && other.KeepsOrder, ShowsResults: p.ShowsResults && other.ShowsResults}
}

// Rings says where a receiver finds the pages of its streams: see multipeer/detail/stream.cuh.
type Rings uint8

// The values of multipeer::detail::Rings.
const (
	RingsResident Rings = iota // they follow the inbox's header
	RingsAttached              // each comes with its first message: see [OwnRingOffset]
	RingsLent                  // see [PageWords.Lent]; the queues must keep order
)

// Remote tells a kernel how to reach a queued peer. Channel c uses queue (FirstQueue + c) % QueueCount.
type Remote struct {
	_          structs.HostLayout
	Queues     uint64 // address of [QueueCount]Queue, a multiple of Align
	Marks      uint64 // address of the pair's [QueueCount]FlushMarks
	QueueCount uint32
	FirstQueue uint32
	FetchKey   uint32   // the remote key of a fetch, whose remote address is an offset in this rank's inbox
	Promises   Promises // of all the queues
	Rings      Rings
	// EveryAtomic says that the consumer also has and, or, xor and swap, and all atomics on 4 bytes.
	EveryAtomic bool
	Inbox       Region
	// Binding, unless it is 0, is the address of a word that tells which queues the pair really uses. Queues then only
	// lead to the proxy. The word is 0 until a kernel has asked the proxy. Then it is [BoundToProxy], or else the address
	// of some Queues plus their number, of which channel c uses c % QueueCount % number.
	Binding uint64
	Locks   Locks
}

// AtomicLocks is how many 64-bit locks a rank has whose atomics a NIC executes: see multipeer/detail/atomic.cuh.
const AtomicLocks = 512

// Locks says where a peer has those, as that NIC knows them. It is zero on a link that leads elsewhere.
type Locks struct {
	_       structs.HostLayout
	Address uint64
	Key     uint32
	_       uint32
}

// BoundToProxy is the [Remote.Binding] of a pair that uses the Remote's own queues.
const BoundToProxy = 1

// Under [RingsAttached], the proxies write these words at [Shape.StreamBoxOffset].
const (
	// OwnRingOffset has the address of the channel's ring on this device, or 0 if kernels must fetch from it.
	OwnRingOffset = 8
	// PeerRingOffset has the address of its ring at the peer, and then the key. It is 0 until a kernel has asked.
	PeerRingOffset = 16
)

// FlushMarks are what the kernels know of their requests to one peer on one queue.
type FlushMarks struct {
	_         structs.HostLayout
	Unflushed uint64 // not 0 once there has been a put, a get or a signal
	_         [3]uint64
}

// PageWords are the resident part of one page of a stream's ring. They lie at [Shape.PageWordsOffset].
type PageWords struct {
	_ structs.HostLayout
	// Arrived counts the bytes that have come to the page in all laps. The sender advances it once after each write.
	Arrived atomic.Uint32
	// Lent is the address of the page's pinned memory in units of [MaxPageBytes], or 0 if kernels must fetch from the
	// page. It may change only while Taken equals Arrived and no write is still to be counted.
	Lent atomic.Uint32
	// Taken is the count up to which kernels have read, under [RingsLent].
	Taken atomic.Uint32
	_     uint32
}

// Queue is the kernels' side of one queue pair. Its first request and completion have index 0.
type Queue struct {
	_                structs.HostLayout
	Ring             uint64 // address of Depth 64-byte requests
	Record           uint64 // address of the doorbell record's word 0
	Doorbell         uint64 // address of the NIC's register, or 0 if a CPU watches the record
	Completions      uint64 // address of CompletionDepth 64-byte entries
	CompletionRecord uint64 // address of the word that gets the 24-bit consumer index, big-endian
	Depth            uint32 // a power of two
	CompletionDepth  uint32 // a power of two, at least Depth
	Number           uint32 // of the queue pair: 24 bits
	Rail             uint32 // index into Region.Keys
	Promises         Promises
	Shared           bool   // it serves many peers
	Slots            uint64 // address of QueueSlots registered slots, a multiple of Align
	SlotBytes        uint32 // a multiple of Align, and at least MinPageBytes
	SlotKey          uint32
	_                [22]uint64
}
