package control

// This file is the parent's side of a team's step: see tree.go. A child may call before the parent's program has reached the
// step, or after it has given up, so the listener serves it without that program.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
)

// A stepID names one step of one call of a team.
type stepID struct {
	Team string `json:"team"`
	Call uint64 `json:"call"`
	Step int    `json:"step"`
}

// A report holds envelopes or a failure. A child sends one for its subtree, and may then send a failure as its withdrawal. The
// parent answers with one that is the step's outcome.
type report struct {
	Step     string `json:"step,omitempty"`
	Order    string `json:"order,omitempty"` // the digest of the members in the team's order
	Host     string `json:"host,omitempty"`
	Failure  *Fault `json:"failure,omitempty"`
	JobFault *Fault `json:"job_fault,omitempty"` // so that a child does not take the job's failure for one of the call alone
	Count    int    `json:"count,omitempty"`     // of the envelopes, which follow in batches

	envelopes [][]byte
}

func (r report) send(conn FrameConn) error {
	r.Count = len(r.envelopes)
	head, _ := json.Marshal(r) // of numbers and strings, which cannot fail
	for _, frame := range append([][]byte{head}, encodeBatches(0, "", r.envelopes)...) {
		if err := conn.Send(frame); err != nil {
			return err
		}
	}
	return nil
}

// receiveReport reads a report of at most limit envelopes.
func receiveReport(conn FrameConn, limit int) (r report, err error) {
	head, err := conn.Receive()
	if err == nil {
		err = json.Unmarshal(head, &r)
	}
	if err != nil {
		return r, err
	}
	for len(r.envelopes) < r.Count {
		frame, err := conn.Receive()
		if err != nil {
			return r, err
		}
		b, err := decodeBatch(frame[min(1, len(frame)):], limit-len(r.envelopes))
		if err != nil {
			return r, err
		}
		r.envelopes = append(r.envelopes, b.blocks...)
	}
	return r, nil
}

// A gathering is what a member and its children share during one step.
type gathering struct {
	changed     chan struct{} // wakes the member's own goroutine
	withdrawals chan *Fault   // has the first that came after the reports were taken
	decided     chan struct{} // closed once outcome is set

	mu       sync.Mutex
	reports  map[int]report // by child
	serving  int            // the children that have reported, and have yet to get the outcome
	taken    bool           // the reports are on their way up, so this member can no longer decide
	outcome  *report
	waits    []Wait
	left     bool // the member's own call has passed the step
	children int  // known once left is set
}

// gatherings holds those of the steps that are under way. One that has failed stays until all children have come to learn that.
type gatherings struct {
	mu     sync.Mutex
	byStep map[stepID]*gathering
}

func (gs *gatherings) at(id stepID) *gathering {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if gs.byStep[id] == nil {
		gs.byStep[id] = &gathering{
			changed: make(chan struct{}, 1), withdrawals: make(chan *Fault, 1), decided: make(chan struct{}), reports: map[int]report{},
		}
	}
	return gs.byStep[id]
}

func (gs *gatherings) leave(id stepID, children int) {
	g := gs.at(id)
	g.update(func() { g.left, g.children, g.waits = true, children, nil })
	gs.dropIfOver(id, g)
}

func (gs *gatherings) dropIfOver(id stepID, g *gathering) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.left && len(g.reports) >= g.children {
		delete(gs.byStep, id)
	}
}

// waits returns the waits of the rank's team calls.
func (gs *gatherings) waits() (waits []Wait) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	for _, g := range gs.byStep {
		g.mu.Lock()
		waits = append(waits, g.waits...)
		g.mu.Unlock()
	}
	return waits
}

// update makes a change under the lock, and wakes the member's own goroutine.
func (g *gathering) update(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
	select {
	case g.changed <- struct{}{}:
	default:
	}
}

func (g *gathering) setWaits(waits []Wait) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.waits = waits
}

// take returns the step's failure if it has one, or else the children that are missing, or else their reports.
func (g *gathering) take(children []int) (reports []report, missing []int, failure *Fault) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.outcome != nil {
		return nil, nil, g.outcome.Failure
	}
	for _, child := range children {
		if r, ok := g.reports[child]; ok {
			reports = append(reports, r)
		} else {
			missing = append(missing, child)
		}
	}
	g.taken = len(missing) == 0
	return reports, missing, nil
}

// decide sets the outcome, unless there is one, and returns the one that holds.
func (g *gathering) decide(outcome report) report {
	g.update(func() {
		g.decideLocked(outcome)
		outcome = *g.outcome
	})
	return outcome
}

func (g *gathering) decideLocked(outcome report) {
	if g.outcome == nil {
		g.outcome = &outcome
		close(g.decided)
	}
}

// withdraw fails the step if this member still can, and otherwise leaves the reason for it to pass up.
func (g *gathering) withdraw(why *Fault) {
	g.update(func() {
		if !g.taken {
			g.decideLocked(report{Failure: why})
		}
		select {
		case g.withdrawals <- why:
		default:
		}
	})
}

// awaitDeliveries returns when the children that have reported have the outcome, so that the member may close or exit.
func (g *gathering) awaitDeliveries(ctx context.Context) {
	for ctx.Err() == nil {
		g.mu.Lock()
		serving := g.serving
		g.mu.Unlock()
		if serving == 0 {
			return
		}
		select {
		case <-g.changed:
		case <-ctx.Done():
		}
	}
}

// serveChild takes a child's report, and answers with the outcome.
func (p *Plane) serveChild(conn FrameConn, child int, id stepID) {
	defer context.AfterFunc(p.serving, conn.Close)()
	g := p.gatherings.at(id)
	lost := func(err error) *Fault {
		p.awaitNews(p.life, faultGrace) // if the child has died, the job's failure says more
		return &Fault{Rank: child, Reason: fmt.Sprintf("lost: its connection to rank %d failed in a team's call: %v", p.Rank(), err)}
	}
	r, err := receiveReport(conn, p.Size())
	if err != nil {
		r = report{Failure: lost(err)}
	}
	g.update(func() {
		g.reports[child] = r
		g.serving++
		if r.Failure != nil {
			g.decideLocked(report{Failure: r.Failure})
		}
	})
	p.gatherings.dropIfOver(id, g)
	defer g.update(func() { g.serving-- })

	var answering sync.WaitGroup
	defer answering.Wait()
	answering.Go(func() {
		select {
		case <-g.decided:
			outcome := *g.outcome
			outcome.JobFault, _ = errors.AsType[*Fault](p.Err())
			_ = outcome.send(conn) // the child acts on a broken connection
		case <-p.serving.Done():
		}
	})
	// The child hangs up when it has the outcome.
	for r, err = receiveReport(conn, 0); err == nil && r.Failure != nil; r, err = receiveReport(conn, 0) {
		g.withdraw(r.Failure)
	}
	select {
	case <-g.decided:
	default:
		g.withdraw(lost(err))
	}
}
