// Package queue is the host's side of the queues through which kernels reach network peers: the
// memory of such a peer, and the rings that a proxy serves in place of an mlx5 NIC.
//
// All peers of a proxy share one set of queues, whose requests name their destination. Exchange writes every peer's table
// entry, so a peer's first use needs no call to the driver. A sender copies each step of a message into a slot of its queue.
// The receiver's proxy lends the step pinned memory, or else ordinary memory, from which the kernel asks it for copies. No
// kernel waits for a peer while it holds a slot, and a proxy always accepts what arrives, so a lack of pinned memory
// cannot cause a deadlock.
//
// The rules that every consumer of a ring keeps are in package layout.
package queue

import (
	"encoding/binary"
	"fmt"

	"github.com/multipeer/multipeer/internal/layout"
)

// An Op is the opcode of an mlx5 work request.
type Op uint8

// The requests that kernels make.
const (
	Write       Op = 0x08
	Read        Op = 0x10
	CompareSwap Op = 0x11
	FetchAdd    Op = 0x12
	// Fetch asks the proxy itself for bytes of a ring from Peer. See [layout.Remote.FetchKey].
	Fetch Op = 0xf0
	// Bind asks it to set Peer's [layout.Remote.Binding].
	Bind Op = 0xf1
	// Attach asks it for a ring at Peer. Remote is the channel, and the key is that of a fetch. See [layout.PeerRingOffset].
	Attach Op = 0xf2
	// These atomics are only for a consumer that has [layout.Remote.EveryAtomic].
	And  Op = 0xf3
	Or   Op = 0xf4
	Xor  Op = 0xf5
	Swap Op = 0xf6
)

const (
	// BlockBytes is the size of a request, and of a completion.
	BlockBytes = 64
	// MaxInline is the most data that a write can hold in its own block.
	MaxInline = 28

	segmentBytes = 16
	inlineFlag   = 1 << 31
	looseFlag    = 0x02
	signalFlag   = 0x08
	fenceFlags   = 0xe0
	atomicBytes  = 8
)

// A Request is a decoded work request. It holds no reference to its ring.
type Request struct {
	Op        Op
	Signalled bool // it wants a completion
	Fenced    bool // it must not start before earlier reads and atomics have ended
	Inline    bool // a write whose bytes are in Data, and that has no Local
	Loose     bool // an inline write that need not be one store, nor land behind the loose write before it
	Index     uint16
	Length    uint32
	Peer      int32 // on a shared ring

	Local, Remote       uint64
	LocalKey, RemoteKey uint32

	Operand uint64 // what an atomic combines with its word, or swaps in
	Compare uint64
	Data    [MaxInline]byte
}

// decode reads the block that should hold request index of queue pair number, and refuses all that
// package layout does not allow.
func (r *Request) decode(block *[BlockBytes]byte, number uint32, index uint16, everyAtomic bool) error {
	be := binary.BigEndian
	head, queue := be.Uint32(block[0:]), be.Uint32(block[4:])
	*r = Request{
		Op: Op(head), Index: index, Peer: int32(be.Uint32(block[12:])),
		Signalled: block[11]&signalFlag != 0, Fenced: block[11]&fenceFlags != 0, Loose: block[11]&looseFlag != 0,
		Remote: be.Uint64(block[16:]), RemoteKey: be.Uint32(block[24:]),
	}
	if head>>8 != uint32(index) || queue>>8 != number {
		return fmt.Errorf("request %d of queue %#x is marked as request %d of queue %#x", index, number, head>>8, queue>>8)
	}
	used, err := r.decodeBody(block, everyAtomic)
	if err != nil {
		return fmt.Errorf("request %d of queue %#x %w", index, number, err)
	}
	if got, want := int(uint8(queue)), (used+segmentBytes-1)/segmentBytes; got != want {
		return fmt.Errorf("request %d of queue %#x counts %d segments and has %d", index, number, got, want)
	}
	return nil
}

// decodeBody reads what follows the remote address, and returns how much of the block is used.
func (r *Request) decodeBody(block *[BlockBytes]byte, everyAtomic bool) (used int, err error) {
	be := binary.BigEndian
	switch count := be.Uint32(block[32:]); {
	case r.Op == Write && count&inlineFlag != 0:
		r.Inline, r.Length = true, count&^inlineFlag
		if r.Length < 1 || r.Length > MaxInline {
			return 0, fmt.Errorf("has %d inline bytes: want 1 to %d", r.Length, MaxInline)
		}
		return 36 + copy(r.Data[:r.Length], block[36:]), nil
	case r.Op == Write || r.Op == Read || r.Op == Fetch || r.Op == Bind || r.Op == Attach:
		if r.decodeLocal(block[32:]); r.Length < 1 || r.Length > layout.MaxRequestBytes {
			return 0, fmt.Errorf("moves %d bytes: want 1 to %d", r.Length, layout.MaxRequestBytes)
		}
		return 48, nil
	case r.Op == CompareSwap || r.Op == FetchAdd || everyAtomic && r.Op >= And && r.Op <= Swap:
		return BlockBytes, r.decodeAtomic(block, everyAtomic)
	}
	return 0, fmt.Errorf("has the unknown opcode %#x", uint8(r.Op))
}

func (r *Request) decodeAtomic(block *[BlockBytes]byte, everyAtomic bool) error {
	r.Operand, r.Compare = binary.BigEndian.Uint64(block[32:]), binary.BigEndian.Uint64(block[40:])
	r.decodeLocal(block[48:])
	if known := r.Length == atomicBytes || everyAtomic && r.Length == 4; !known || r.Remote%uint64(r.Length) != 0 {
		return fmt.Errorf("is an atomic on %d bytes at %#x: want an aligned word of %d", r.Length, r.Remote, atomicBytes)
	}
	return nil
}

func (r *Request) decodeLocal(segment []byte) {
	be := binary.BigEndian
	r.Length, r.LocalKey, r.Local = be.Uint32(segment), be.Uint32(segment[4:]), be.Uint64(segment[8:])
}
