package layout

import (
	"cmp"
	"fmt"
)

// Code is the outcome of a device call: multipeer::Code.
type Code uint32

// Timeout, Aborted, Mismatch and Network are failures of the transport. Those after them are refusals of one call.
const (
	OK Code = iota
	Pending
	Timeout
	Aborted
	Mismatch
	Network
	Unconnected
	BadRank
	BadChannel
	BadSignal
	BadBarrier
	BadWindow
	BadArgument
	BadVersion
	NoRoom
	Withdrawn
)

var codeText = [...]string{
	OK:          "ok",
	Pending:     "pending",
	Timeout:     "timed out",
	Aborted:     "aborted",
	Mismatch:    "lengths or calls differ between ranks",
	Network:     "network error",
	Unconnected: "peer not connected",
	BadRank:     "no such rank",
	BadChannel:  "no such channel",
	BadSignal:   "no such signal",
	BadBarrier:  "no such barrier",
	BadWindow:   "outside the window",
	BadArgument: "bad buffer",
	BadVersion:  "kernel built for another version of the handle",
	NoRoom:      "too little room for what the peers send",
	Withdrawn:   "token withdrawn",
}

func (c Code) String() string {
	if int(c) < len(codeText) {
		return codeText[c]
	}
	return fmt.Sprintf("status %d", uint32(c))
}

// Wait says what a kernel was waiting for: multipeer::detail::Wait.
type Wait uint32

// The index of a [Fault] is a channel, a signal, a barrier, a queue pair's number, or the low bits of
// a flag's offset.
const (
	WaitPacketRoom Wait = iota
	WaitPacket
	WaitStagingRoom
	WaitStagingData
	WaitSignal
	WaitSignalLock
	WaitBarrier
	WaitQueueTurn
	WaitCompletion
	WaitFlag
	WaitNone        // the kernel called abort: Seen is the status that it gave
	WaitCallsDiffer // the members of a collective made different calls: Peer is the one at fault
	WaitRefused     // a call was refused: Seen is the status that it got, and Want the kernel's version
	WaitWord        // for a word that any rank may write: Peer is -1, and the index is the word's place in its list
)

// Fault describes a failed device wait. For a Mismatch, Want and Seen are lengths in bytes. For
// Network, they are the index of the failed request and the completion's syndrome.
type Fault struct {
	Code       Code
	Wait       Wait
	Peer       int
	Index      int
	Want, Seen uint64
	Details    Details
}

// Details are further words of a [Fault]. What they mean depends on its Wait.
type Details [64]uint64

func (f *Fault) Error() string {
	if f.Wait == WaitRefused {
		return f.refusal()
	}
	if f.Code == Mismatch {
		return fmt.Sprintf("a kernel's recv of %d bytes on channel %d met a message of %d bytes from rank %d; "+
			"sends and receives must match in order and length", f.Want, f.Index, f.Seen, f.Peer)
	}
	if f.Code == Network {
		return fmt.Sprintf("request %d to rank %d failed on queue pair %#x: %s", f.Want, f.Peer, f.Index, SyndromeText(f.Seen))
	}
	if f.Wait == WaitNone {
		return fmt.Sprintf("a kernel aborted the transport: %s", Code(f.Seen))
	}
	outcome := "timed out"
	if f.Code == Aborted {
		outcome = "was aborted"
	}
	return fmt.Sprintf("a kernel %s %s (wanted %d, saw %d)", outcome, f.Activity(), f.Want, f.Seen)
}

// Activity says what the kernel was doing, as "waiting for signal 7 from rank 1".
func (f *Fault) Activity() string {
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
	case WaitFlag:
		return fmt.Sprintf("waiting for rank %d to write at offset %d of a window, as in a collective", f.Peer, f.Index)
	case WaitWord:
		return fmt.Sprintf("waiting for some rank to write word %d of those that it was given", f.Index)
	case WaitQueueTurn:
		return fmt.Sprintf("waiting for its turn on the queue to rank %d", f.Peer)
	case WaitCompletion:
		return fmt.Sprintf("waiting for the network to finish its requests to rank %d", f.Peer)
	}
	return fmt.Sprintf("waiting for rank %d", f.Peer)
}

// SyndromeText explains the syndrome of an mlx5 error completion.
func SyndromeText(syndrome uint64) string {
	text := map[uint64]string{
		0x01: "bad length", 0x02: "bad request", 0x04: "the local key does not cover the buffer",
		0x05: "the queue had already failed", 0x12: "the peer refused the request",
		0x13: "the peer's key does not cover the buffer", 0x14: "the peer could not carry it out",
		0x15: "the peer does not answer",
	}[syndrome]
	return fmt.Sprintf("%s (syndrome %#x)", cmp.Or(text, "error"), syndrome)
}
