package layout

import "structs"

// A kernel reaches a network peer by writing mlx5 work requests into a queue. For such a peer
// [Peer.Queued] is set, and
//
//   - Peer.Inbox is registered memory that the peer writes, reads and adds to through its queues;
//   - Peer.Outbox is a registered local mirror of the peer's inbox, of the same size. Messages are
//     staged in it, and the results of flushes and atomics land in its first 384 bytes;
//   - Peer.State holds a [Remote] at [RemoteOffset].
//
// Inbox and mirror may be device or pinned memory. State and the [Queue] structs are device memory.
//
// Whoever consumes a queue, NIC or proxy, must keep these rules:
//
//   - Every request is one 64-byte block: a write (with one data segment, or 1 to 28 inline bytes),
//     a read, a fetch-add or a compare-swap. None is empty or longer than [MaxRequestBytes].
//   - Requests up to the index in word 1 of the doorbell record (big-endian, low 16 bits) are ready.
//     The last of them is signalled.
//   - They take effect at the peer in order: none becomes visible there, and no read looks at memory,
//     before all earlier writes and atomics of that queue are visible. But a write of over 16 KiB may
//     land before earlier requests with which it shares no byte, and a write may overtake a read.
//   - An aligned inline write of 4 or 8 bytes is one atomic store. Atomics are in host byte order.
//   - Completions come in order, for signalled requests and for errors. That of a write says only
//     that its source, and every earlier one's, may be reused: a kernel flushes with a read. That of
//     a read or an atomic says that its result, and every earlier one's, is visible to the kernel.
//   - A completion's last byte, which holds opcode and owner bit, is written last. Unused entries
//     start with opcode 15.
const (
	// RemoteOffset is where the [Remote] stands in a queued peer's state.
	RemoteOffset = 64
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

// Region is a pair of registered buffers: a window's parts here and at one peer, or the mirror and
// the peer's inbox. Requests name the local one by the address at which kernels see it.
type Region struct {
	_      structs.HostLayout
	Remote uint64 // the peer's buffer, as its NIC or proxy knows it; 0 if there is none
	Keys   [MaxRails]Keys
}

// Remote tells a kernel how to reach a queued peer. Channel c uses queue c % QueueCount.
type Remote struct {
	_          structs.HostLayout
	Queues     uint64 // address of [QueueCount]Queue, a multiple of Align
	QueueCount uint32
	_          uint32
	Inbox      Region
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
	_                [9]uint64
}
