package layout

import (
	"structs"
	"unsafe"
)

// In the checking mode, the GapBytes on either side of a window's part hold GapFill, and so does a freed part.
const (
	GapBytes = 4 << 10
	GapFill  = 0xfb
)

// Checks is the start of the checking mode's device memory: multipeer::detail::Checks. [WatchedParts] of
// [WatchedPart] follow it, and then what only kernels use.
type Checks struct {
	_         structs.HostLayout
	Names     uint64 // address of the kernels' names, each ended by a zero
	Sweeps    uint64 // how many are reading the parts
	PartsUsed uint32
	_         uint32 // the kernels' own
}

const (
	// WatchedParts is the size of the table of parts.
	WatchedParts = 1 << 15
	// ChecksBytes is the size of all of the checking mode's device memory.
	ChecksBytes = 24 + WatchedParts*24 + 1<<14*48
)

// A WatchedPart is one rank's part of a window, as this rank has mapped it.
type WatchedPart struct {
	_            structs.HostLayout
	Start, Bytes uint64
	Rank         int32
	// Stamp is 0 in an unused entry. Otherwise it has PartLive or PartFreed in its two lowest bits, under a number that
	// changes with the entry.
	Stamp uint32
}

// The states of a [WatchedPart].
const (
	PartLive  = 1
	PartFreed = 2
)

// WatchedPartOffset returns where an entry lies in the checking mode's memory.
func WatchedPartOffset(slot int) int {
	return int(unsafe.Sizeof(Checks{})) + slot*int(unsafe.Sizeof(WatchedPart{}))
}
