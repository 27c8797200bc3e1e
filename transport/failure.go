package transport

import (
	"errors"
	"time"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/transport/internal/health"
)

var (
	// ErrNotExchanged is the error of a call that needs connected peers, before Exchange.
	ErrNotExchanged = errors.New("the transport is not connected yet: all ranks must exchange first")
	// ErrClosed is the error of a call after Close, unless the transport had already failed.
	ErrClosed = health.ErrClosed
	// ErrBadOutput matches the error with which Close reports a failed call. The transport has been released.
	ErrBadOutput = health.ErrBadOutput
)

// holdGracePeriod is how long a program under [EndProcess] has to learn of a failure that holds one of its
// streams. Only tests change it.
var holdGracePeriod = time.Second

// A Fault is the error of a failed transport, and of the calls that the failure ends. Find it with
// [errors.As]. Its fields are not to be changed:
//
//	Rank   int    // the rank at fault, in the job's numbers
//	Host   string // that rank's host, if it is known
//	Reason string
//	Late   bool   // a deadline passed while others waited for the rank
//	Lost   []int  // all ranks of that host, if it has several and none of them answers; Rank is the first
//
// A late rank's Fault matches [context.DeadlineExceeded]. On a rank that called Abort, it wraps the reason.
type Fault = control.Fault

// Abort fails the transport on all ranks, with this rank at fault for the given reason. Kernels that wait
// return with a status, and later calls write nothing. If the transport has failed or is closed, it only
// does what [MultiPeerTransport.Hurry] does.
func (t *MultiPeerTransport) Abort(reason error) {
	if reason == nil {
		reason = errors.New("aborted, with no reason given")
	}
	t.Hurry()
	t.health.Abort(reason)
}

// Err returns nil while the transport works. Afterwards it always returns the same error: a [*Fault], the
// error of Exchange, or [ErrClosed].
//
// A kernel's failed or refused call shows here as soon as that kernel has ended. Err then waits until the rank
// at fault is found, which takes a few round trips, or some seconds if a rank does not answer.
func (t *MultiPeerTransport) Err() error { return t.health.Err() }

// Done returns a channel that is closed when the transport fails or is closed.
func (t *MultiPeerTransport) Done() <-chan struct{} { return t.health.Life().Done() }

// Exit ends the process with this status. Under [EndProcess], a client of MPS first stops the program's threads and
// ends the waits of its kernels, because a client that exits while a kernel runs can harm the others.
func (t *MultiPeerTransport) Exit(status int) { t.health.Exit(status) }

// Acknowledge says that the program has been given the transport's failure. Under [EndProcess], failed
// calls then stop holding their streams, for good, and the process goes on. It does nothing to a transport
// that has not failed.
//
// Shrink acknowledges, and so does every wait that returns the failure: a Sync, [Team.Do] or a collective
// call. Err and calls that only queue work do not. Close releases held calls too, and returns an error if
// there was one and the failure had not been acknowledged.
func (t *MultiPeerTransport) Acknowledge() {
	_ = t.health.Acknowledge() // the program has the error already
}
