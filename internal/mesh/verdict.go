package mesh

import (
	"context"
	"fmt"
	"time"

	"github.com/multipeer/multipeer/internal/blame"
)

// grace is the time that news is given to cross one link.
const grace = 200 * time.Millisecond

// A Fault is the verdict that ends a job: which rank is at fault, and how.
type Fault struct {
	Rank   int    `json:"rank"`
	Host   string `json:"host,omitempty"`
	Reason string `json:"reason"`
	Late   bool   `json:"late,omitempty"` // a deadline passed while others waited for the rank

	cause error // known only where the fault began
}

func (f *Fault) Error() string { return blame.Rank(f.Rank, f.Host) + ": " + blame.Text(f.Reason) }

// Unwrap returns the error given to Abort on the rank that gave it, and [context.DeadlineExceeded]
// for a rank that was late.
func (f *Fault) Unwrap() error {
	if f.Late {
		return context.DeadlineExceeded
	}
	return f.cause
}

// Abort ends the job with this rank at fault, unless there is a verdict already. The neighbours have
// been told when it returns, so the process may exit.
func (m *Mesh) Abort(cause error) {
	m.fail(m.ownFault(blame.Text(cause.Error()), cause))
	_ = m.Outcome()
}

func (m *Mesh) ownFault(reason string, cause error) *Fault {
	return &Fault{Rank: m.rank, Host: blame.Host(), Reason: reason, cause: cause}
}

// Done is closed when there is a verdict. Close does not close it.
func (m *Mesh) Done() <-chan struct{} { return m.failed }

// Err returns the verdict, a [*Fault], or nil while there is none.
func (m *Mesh) Err() error {
	select {
	case <-m.failed:
		return m.fault
	default:
		return nil
	}
}

// fail adopts and passes on the first verdict that it is given.
func (m *Mesh) fail(f *Fault) {
	m.mu.Lock()
	if m.fault != nil || m.closed {
		m.mu.Unlock()
		return
	}
	m.fault = f
	writes := m.flood(encodeNote(note{Fault: f}))
	m.mu.Unlock()

	// The verdict leaves before the caller hears of it. Were the process to exit first, its
	// neighbours would blame it instead.
	awaitWrites(writes, hangUpLimit)
	close(m.failed)
}

// Outcome waits until there is a verdict or the mesh is closed, and returns the verdict or [ErrClosed].
func (m *Mesh) Outcome() error {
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

// failAfter adopts f, unless a better informed verdict arrives within the given time.
func (m *Mesh) failAfter(patience time.Duration, f *Fault) {
	select {
	case <-time.After(patience):
		m.fail(f)
	case <-m.failed:
	case <-m.closing:
	}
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

// ownDeparture returns what this rank says when it closes: the departure that came first, which keeps
// the blame off ranks that only left because another had. The caller holds mu.
func (m *Mesh) ownDeparture() *departure {
	if m.departure != nil && m.departure.Completed <= m.completed {
		return m.departure
	}
	return &departure{Rank: m.rank, Host: blame.Host(), Completed: m.completed}
}

// depart records a departure. Only the earliest matters, and only that is passed on: otherwise the
// end of a job would cost n floods.
func (m *Mesh) depart(d *departure) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed || m.departure != nil && m.departure.Completed <= d.Completed {
		return
	}
	m.departure = d
	m.flood(encodeNote(note{Departure: d}))
	m.wake()
}

// Departure returns a [*Fault] that names a rank that has closed in good order, or nil.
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

// trace follows a probe one hop. The rank that a collective waits for may be waiting itself, in an
// earlier round, so the probe travels until it finds a rank that has not begun. Should it vanish at a
// rank that is frozen, the last sender blames that one: the earlier its round, the less its patience.
func (m *Mesh) trace(p probe) {
	m.mu.Lock()
	w, missing := m.waiting, m.unconnected()
	switch {
	case m.closed || m.completed > p.Seq || w != nil && w.probed:
		m.mu.Unlock()
	case len(missing) > 0:
		m.mu.Unlock()
		m.fail(m.neverConnected(missing[0]))
	case w == nil:
		m.mu.Unlock()
		f := m.ownFault(fmt.Sprintf("did not reach %q before the other ranks' deadline", p.Step), nil)
		f.Late = true
		m.fail(f)
	default:
		w.probed = true
		m.send(w.from, encodeNote(note{Probe: &probe{Seq: m.completed, Step: w.step}}))
		f := w.from.blame(fmt.Sprintf("did not answer in %q before the deadline", w.step))
		f.Late = true
		m.running.Go(func() { m.failAfter(time.Duration(w.round+2)*grace/2, f) })
		m.mu.Unlock()
	}
}
