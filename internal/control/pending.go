package control

// This file tells a user who asks from outside what the rank's calls wait for.

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
)

// JobID returns a name that is equal on all ranks of this control plane and differs from any other's. It reveals no secret.
// In a job of one rank, each call gives another.
func (p *Plane) JobID() string {
	if p.Size() == 1 {
		return rand.Text()
	}
	return fmt.Sprintf("%.16x", sha256.Sum256(p.addresses[0]))
}

// Pending returns the wait of the job's step that this rank is in, if any. It returns at once.
func (p *Plane) Pending() []Wait {
	if step := p.status().Step; step != nil {
		return []Wait{*step}
	}
	return nil
}

// Pending is [Plane.Pending] for the team's steps.
func (t *Team) Pending() (waits []Wait) {
	gs := &t.plane.gatherings
	gs.mu.Lock()
	defer gs.mu.Unlock()
	for id, g := range gs.byStep {
		if id.Team == t.sequence.id {
			g.mu.Lock()
			waits = append(waits, g.waits...)
			g.mu.Unlock()
		}
	}
	return waits
}
