// Package layout mirrors the structures that the host writes and kernels read. The C++ side is
// multipeer/detail/layout.cuh; a test compares every offset and constant with the compiler's.
//
// A rank prepares this memory for its kernels, all of it zeroed before use:
//
//   - one [HostPage], in pinned host memory;
//   - one [RankState], a table of [Peer] by global rank, and a table of int32 global ranks by NVL
//     rank, in device memory. Their addresses never change;
//   - for each mapped peer, itself included, an inbox of [Shape.InboxBytes] that the peer maps and
//     writes, and [Shape.StateBytes] of private device memory. Both start on a multiple of [Align].
//
// Addresses are as the rank's own device sees them.
package layout

import (
	"structs"
	"unsafe"
)

// Version names this layout. Kernels built for another get a status from every call.
const Version = 1

// NoTimeout in [Handle.TimeoutNs] lets waits last until they succeed or are aborted.
const NoTimeout = ^uint64(0)

// Handle is the kernel argument multipeer::Handle.
type Handle struct {
	_            structs.HostLayout
	Version      uint16 // first, so that it stays in place when the rest moves
	Channels     uint16
	Signals      uint16
	Barriers     uint16
	Rank         int32
	Size         int32
	NVLRank      uint16
	NVLSize      uint16
	StagingBytes uint32
	TimeoutNs    uint64
	Peers        uint64 // address of [WorldSize]Peer
	NVLRanks     uint64 // address of [NVLSize]int32
	State        uint64 // address of the RankState
	// QueuedPeers is the address of [WorldSize]Peer that holds every path through a queue: those of the
	// network peers again, and any second path to a mapped peer. It is 0 if there can be none.
	QueuedPeers uint64
	// AtomicPeers is the address of [WorldSize]Peer, or 0 if every rank reaches every other with native
	// atomics. An entry that is Queued leads to the one executor of atomics on that rank's memory, and
	// needs no more than [AtomicShape]. For any other, the GPUs execute them through the mapping.
	AtomicPeers uint64
	// Members is the address of [Size]Member for a team, or 0 for the world. Rank, Size, NVLRank, NVLSize
	// and NVLRanks are in the team's numbers; the peer tables and windows' Parts are by world rank.
	Members   uint64
	WorldSize int32
	_         [11]uint32
}

// Member is one rank of a team.
type Member struct {
	_       structs.HostLayout
	World   int32
	NVLRank int32 // among the members that this rank maps, or -1
}

// Window is the kernel argument multipeer::Window.
type Window struct {
	_     structs.HostLayout
	Local uint64 // address of this rank's part
	Bytes uint64
	Parts uint64 // address of [WorldSize]Part
	Owner uint64 // Handle.State of the transport that made the window
	// Offset, a multiple of 16, is where the window starts within what Parts describes. Local and
	// Multicast include it.
	Offset    uint64
	Multicast uint64 // address at which stores reach every rank's part, or 0
	_         [2]uint64
}

// Part tells how to reach one rank's part of a window.
type Part struct {
	_      structs.HostLayout
	Mapped uint64 // a multiple of 16, or 0 if it is not mapped here
	Region Region // through a queue
	// AtomicRegion is for the first queue, on rail 0, of the entry in [Handle.AtomicPeers]. Where it is
	// empty and the entry is Queued, atomics give the status Unconnected.
	AtomicRegion Region
}

// PeerType is the transport planned for a peer.
type PeerType uint8

// The values of multipeer::Type.
const (
	TypeNone PeerType = iota
	TypeSelf
	TypeNVL
	TypeIBGDA
	TypeVerbs
	TypeTCP
)

// Peer is one entry of the peer table. The addresses are zero for a peer that is not connected.
// For the rank itself, Inbox and Outbox are equal.
type Peer struct {
	_             structs.HostLayout
	Inbox         uint64 // this rank's inbox for the peer
	Outbox        uint64 // the peer's inbox for this rank
	State         uint64 // this rank's private state for the peer
	NVLRank       int32  // -1 outside the NVL set
	Type          PeerType
	NativeAtomics bool // whether this device's atomics work on the peer's memory
	Queued        bool // whether it is reached through a queue: see RemoteOffset
	_             byte
}

// RankState is what all kernels of one rank share.
type RankState struct {
	_        structs.HostLayout
	HostPage uint64 // address of the HostPage
	Failed   Code   // the first failed wait; never cleared
	_        uint32
}

// Bytes returns the memory of v, which must hold no Go pointers. The result aliases v.
func Bytes[T any](v ...T) []byte {
	var one T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(v))), uintptr(len(v))*unsafe.Sizeof(one))
}
