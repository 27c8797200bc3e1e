package layout

import "structs"

// StateBlockBytes is the size and the alignment of the block that holds a rank's states, [Align] apart: first the
// transport's, and then one for each space.
const StateBlockBytes = 128 << 10

// RankState is what all kernels of one rank share, in the transport or in one of its spaces.
type RankState struct {
	_        structs.HostLayout
	HostPage uint64    // address of the HostPage
	Failed   Code      // the first failed wait; never cleared
	_        [2]uint32 // the kernels' own, as is the next
	_        uint64
	Checks   uint64 // address of the [Checks], in the transport's state in the checking mode
}

// DepartedOffset is the byte of a mapped peer's inbox that the peer sets when it closes.
const DepartedOffset = TrialBytes - 4

// Window is the kernel argument multipeer::Window.
type Window struct {
	_     structs.HostLayout
	Local uint64 // address of this rank's part
	Bytes uint64
	Parts uint64 // address of [WorldSize]Part, or of one OpenedPart
	Owner uint64 // Handle.State of the transport that made the window, plus the window's Form
	// Offset, a multiple of 16, is where the window starts within what Parts describes. Local and
	// Multicast include it.
	Offset    uint64
	Multicast uint64 // address at which stores reach every rank's part, or 0
	// These two are those of the window's device.Lifetime.
	LifetimeWord   uint64
	LifetimeSerial uint32
	// Identity is equal on two ranks only for the same window, and only if its members can map each other's parts
	// wherever they map each other. Its lowest bit is set if the parts are buffers that the ranks have registered.
	Identity uint32
}

// A Form says how kernels reach the other parts of a window: multipeer::detail::Form.
type Form uint8

// The forms.
const (
	Plain       Form = iota // all parts have one size, and every mapped peer's part is mapped
	Uneven                  // each Part says how large it is, and how to reach it
	UnevenSlice             // the same, but no part reaches beyond the slice's size
	Opened                  // from a token
)
