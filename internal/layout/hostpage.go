package layout

import (
	"fmt"
	"structs"
	"sync/atomic"
	"unsafe"
)

// Code is the outcome of a device call: multipeer::Code.
type Code uint32

// Timeout, Aborted and Mismatch are failed waits, and stay. The others concern one call.
const (
	OK Code = iota
	Pending
	Timeout
	Aborted
	Mismatch
	Unconnected
	BadRank
	BadChannel
	BadSignal
	BadBarrier
	BadWindow
	BadArgument
	BadVersion
)

// Wait says what a kernel was waiting for: multipeer::detail::Wait.
type Wait uint32

// The index of a [Fault] is a channel, but for the last three.
const (
	WaitPacketRoom Wait = iota
	WaitPacket
	WaitStagingRoom
	WaitStagingData
	WaitSignal
	WaitSignalLock
	WaitBarrier
)

// HostPageBytes is the size of a [HostPage].
const HostPageBytes = int(unsafe.Sizeof(HostPage{}))

// HostPage is the pinned memory through which the host and running kernels reach each other.
type HostPage struct {
	_     structs.HostLayout
	abort atomic.Uint32
	_     [15]uint32
	code  atomic.Uint32 // written last: the fields below are valid once it is not OK
	wait  Wait
	peer  int32
	index uint32
	want  uint64
	seen  uint64
	_     [4]uint64
}

// HostPageAt views page-aligned memory of at least [HostPageBytes] as a HostPage.
func HostPageAt(memory []byte) *HostPage {
	return (*HostPage)(unsafe.Pointer(unsafe.SliceData(memory[:HostPageBytes])))
}

// Abort makes every present and future device wait fail.
func (p *HostPage) Abort() { p.abort.Store(1) }

// Fault returns the rank's first failed wait, or nil.
func (p *HostPage) Fault() *Fault {
	code := Code(p.code.Load())
	if code == OK {
		return nil
	}
	return &Fault{Code: code, Wait: p.wait, Peer: int(p.peer), Index: int(p.index), Want: p.want, Seen: p.seen}
}

// Fault describes a failed device wait. For a Mismatch, Want and Seen are lengths in bytes.
type Fault struct {
	Code       Code
	Wait       Wait
	Peer       int
	Index      int
	Want, Seen uint64
}

func (f *Fault) Error() string {
	if f.Code == Mismatch {
		return fmt.Sprintf("a kernel's recv of %d bytes on channel %d met a message of %d bytes from rank %d; "+
			"sends and receives must match in order and length", f.Want, f.Index, f.Seen, f.Peer)
	}
	outcome := "timed out"
	if f.Code == Aborted {
		outcome = "was aborted"
	}
	return fmt.Sprintf("a kernel %s %s (wanted %d, saw %d)", outcome, f.activity(), f.Want, f.Seen)
}

func (f *Fault) activity() string {
	switch f.Wait {
	case WaitPacketRoom, WaitStagingRoom:
		return fmt.Sprintf("in send, waiting for rank %d to receive on channel %d", f.Peer, f.Index)
	case WaitPacket:
		return fmt.Sprintf("in recv, waiting for rank %d to send on channel %d", f.Peer, f.Index)
	case WaitStagingData:
		return fmt.Sprintf("in recv, waiting for the rest of rank %d's message on channel %d", f.Peer, f.Index)
	case WaitSignal:
		return fmt.Sprintf("waiting for signal %d from rank %d", f.Index, f.Peer)
	case WaitSignalLock:
		return fmt.Sprintf("waiting for its turn to raise signal %d of rank %d", f.Index, f.Peer)
	case WaitBarrier:
		return fmt.Sprintf("waiting for rank %d at barrier %d", f.Peer, f.Index)
	}
	return fmt.Sprintf("waiting for rank %d", f.Peer)
}
