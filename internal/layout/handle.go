package layout

import (
	"structs"
	"time"
)

// Version names this layout. Every call of a kernel that was built for another is refused. So that the
// host hears of that, no layout may move Version, TimeoutNs or State in a [Handle], the first two fields
// of [RankState], or any of [HostPage] up to the end of its details. Kernels of layout 1 cannot tell the host.
// Their handle has 128 bytes, so a launch refuses them as long as ours has another size.
const Version = 3

// The two lowest bits of [Handle.TimeoutNs] say what a call does when it cannot succeed.
const (
	lenient = 1 // a refusal only returns its status; kernels set it
	holds   = 2 // a failure returns only after [HostPage.Release]
)

// NoTimeout in [Handle.TimeoutNs] lets waits last until they succeed or are aborted.
const NoTimeout = ^uint64(lenient | holds)

// TimeoutOf returns the value of [Handle.TimeoutNs] for a positive duration.
func TimeoutOf(d time.Duration) uint64 { return uint64(d.Nanoseconds()) & NoTimeout }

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
	Kernel    uint32 // in the checking mode, where the kernel's name lies in [Checks].Names; or 0
	// OtherQueuedPeers is the transport's QueuedPeers, in the handle of a space that lacks some ranks. Otherwise it is 0.
	OtherQueuedPeers uint64
}

// Holding returns the same handle, but one whose failed calls wait for [HostPage.Release].
func (h Handle) Holding() Handle {
	h.TimeoutNs |= holds
	return h
}

// Member is one rank of a team.
type Member struct {
	_       structs.HostLayout
	World   int32
	NVLRank int32 // among the members that this rank maps, or -1
}
