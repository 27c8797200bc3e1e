package control

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/multipeer/multipeer/internal/errmsg"
)

const (
	// linkGrace is the time that news is given to cross one link.
	linkGrace = 200 * time.Millisecond
	// searchLimit bounds the search for the rank at fault.
	searchLimit = 3 * time.Second
)

// A Fault is the failure of a job: which rank is at fault, and how.
type Fault struct {
	Rank   int    `json:"rank"`
	Host   string `json:"host,omitempty"`
	Reason string `json:"reason"`
	Late   bool   `json:"late,omitempty"` // a deadline passed while others waited for the rank
	Lost   []int  `json:"lost,omitempty"` // all ranks of the host, ascending, if it has several and is lost

	// These are known only where the fault began.
	cause  error
	silent bool // the rank does not answer
}

func (f *Fault) Error() string { return errmsg.Rank(f.Rank, f.Host) + ": " + errmsg.Text(f.Reason) }

// Unwrap returns the error given to Abort on the rank that gave it, and [context.DeadlineExceeded]
// for a rank that was late.
func (f *Fault) Unwrap() error {
	if f.Late {
		return context.DeadlineExceeded
	}
	return f.cause
}

// Abort fails the job on all ranks, with this rank at fault for the given reason, unless the job has failed already or the
// mesh is closed. The neighbours have been told when it returns, so the process may exit. If the reason is a step's report
// that a rank has left, the fault is that rank's.
func (m *Mesh) Abort(reason error) {
	if reason == nil {
		reason = errors.New("aborted")
	}
	gone, departed := errors.AsType[*Fault](m.Departure())
	f, ok := reason.(*Fault) //nolint:errorlint // a wrapped one may be another job's
	if !ok || !departed || f.Rank != gone.Rank {
		f = m.ownFault(errmsg.Text(reason.Error()), reason)
	}
	m.declare(f)
}

// declare is Abort with any rank at fault.
func (m *Mesh) declare(f *Fault) {
	m.Hurry()
	m.fail(f)
	_ = m.awaitEnd()
}

func (m *Mesh) ownFault(reason string, cause error) *Fault {
	return &Fault{Rank: m.rank, Host: errmsg.Host(), Reason: reason, cause: cause}
}

// Done is closed when the job has failed: a rank has aborted, died, fallen silent or fallen out of step. Neither this
// rank's Close nor another's closes it.
func (m *Mesh) Done() <-chan struct{} { return m.failed }

// Err returns the job's [*Fault], or nil while there is none. It never changes once it is set.
func (m *Mesh) Err() error {
	select {
	case <-m.failed:
		return m.fault
	default:
		return nil
	}
}

// fail makes f the job's fault and tells the neighbours, unless there is a fault already.
func (m *Mesh) fail(f *Fault) {
	m.mu.Lock()
	if explain := m.explainSilent; f.silent && m.fault == nil && !m.closed {
		m.mu.Unlock()
		f = explain(f)
		m.mu.Lock()
	}
	if m.fault != nil || m.closed {
		m.mu.Unlock()
		return
	}
	m.fault = f
	writes := m.broadcast(encodeNotice(notice{Fault: f}))
	m.mu.Unlock()

	// The neighbours must be told before the caller is. If the process exited first, they would blame it instead.
	awaitWrites(writes, disconnectLimit)
	close(m.failed)
}

// awaitEnd waits until the job has failed or the mesh is closed, and returns the fault or [ErrClosed].
func (m *Mesh) awaitEnd() error {
	select {
	case <-m.failed:
		return m.fault
	case <-m.closing:
		return m.closedErr()
	}
}

func (m *Mesh) closedErr() error {
	if err := m.Err(); err != nil {
		return err
	}
	return ErrClosed
}

// staysHealthy reports whether the mesh stays open, and without a fault, for the given time.
func (m *Mesh) staysHealthy(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-m.failed:
	case <-m.closing:
	}
	return false
}

// A departure is the news that a rank has closed in good order.
type departure struct {
	Rank      int    `json:"rank"`
	Host      string `json:"host,omitempty"`
	Completed uint64 `json:"completed"` // the collectives that it took part in
}

func (d *departure) err(when string) error {
	return &Fault{Rank: d.Rank, Host: d.Host, Reason: "left the job" + when}
}

// ownDeparture returns the departure that this rank announces when it closes. That is the earliest one that it knows
// of, so that a rank is not blamed if it left only because another had. The caller holds mu.
func (m *Mesh) ownDeparture() *departure {
	if m.departure != nil && m.departure.Completed <= m.completed {
		return m.departure
	}
	return &departure{Rank: m.rank, Host: errmsg.Host(), Completed: m.completed}
}

// depart records a departure. Only the earliest matters, and only that is passed on: otherwise the
// end of a job would cost n broadcasts.
func (m *Mesh) depart(d *departure) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed || m.departure != nil && m.departure.Completed <= d.Completed {
		return
	}
	if m.departure == nil {
		close(m.departed)
	}
	m.departure = d
	m.broadcast(encodeNotice(notice{Departure: d}))
	m.wake()
}

// Departure returns a [*Fault] that names the first rank to close in good order, or nil. That does not fail the job,
// but no step that the rank took no part in can succeed.
func (m *Mesh) Departure() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.departure == nil {
		return nil
	}
	return m.departure.err("")
}

// A probe looks for the rank that holds up a collective whose deadline has passed.
type probe struct {
	Seq  uint64 `json:"seq"`
	Step string `json:"step"`
}

// setExplainers sets the functions that are called before this rank is blamed for missing a collective's deadline, and
// before it blames another for its silence. Each gets that fault, and returns it or one that is nearer to the cause.
func (m *Mesh) setExplainers(late, silent func(*Fault) *Fault) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.explainLate, m.explainSilent = late, silent
}

// followProbe passes a probe on by one link. The rank that a collective waits for may itself be waiting, in an earlier
// round, so the probe travels until it finds a rank that has not begun the collective. The liveness check finds a rank
// that is frozen. If neither finds one, this rank blames the rank that it waits for.
func (m *Mesh) followProbe(p probe) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.joinLivenessCheck()
	switch w, missing := m.waiting, m.unconnected(); {
	case m.closed:
	case len(missing) > 0:
		m.running.Go(func() { m.blameUnconnected(missing[0]) })
	case w == nil || m.completed > p.Seq:
		m.blameSelf(p.Step)
	case !w.probed:
		w.probed = true
		m.send(w.from, encodeNotice(notice{Probe: &probe{Seq: m.completed, Step: w.step}}))
		f := w.from.blame(fmt.Sprintf("did not answer in %q before the deadline", w.step))
		f.Late = true
		m.running.Go(func() {
			if m.staysHealthy(livenessTimeout + searchLimit + 5*linkGrace) {
				m.fail(f)
			}
		})
	}
}

// blameSelf blames this rank for being late, unless another proves to be the cause. The caller holds mu.
func (m *Mesh) blameSelf(step string) {
	if m.late {
		return
	}
	m.late = true
	f, explain := m.ownFault(fmt.Sprintf("did not reach %q before the other ranks' deadline", step), nil), m.explainLate
	f.Late = true
	m.running.Go(func() {
		m.checkLiveness()
		m.fail(explain(f))
	})
}
