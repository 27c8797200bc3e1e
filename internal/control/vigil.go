package control

import (
	"context"
	"time"
)

const (
	vigilPeriod = 100 * time.Millisecond
	// sightings is how often a wait must be seen to have aged since its peer was found gone. The first may
	// have been posted before, and the second may follow a poll from before; the third cannot.
	sightings = 3
)

// A suspect is a peer that is waited for, and has not answered.
type suspect struct {
	askErr    error
	failures  int
	age       time.Duration // of the wait, as last seen
	sightings int
}

// keepVigil looks after the peers that this rank's kernels wait for, once any rank has left in good order.
// Such a rank has delivered all that it ever will, so a wait for it is in vain. And the mesh may have come
// apart, so that the news of a death no longer arrives.
func (p *Plane) keepVigil() {
	select {
	case <-p.mesh.Departed():
	case <-p.life.Done():
		return
	}
	ticker := time.NewTicker(vigilPeriod)
	defer ticker.Stop()
	for suspects := map[int]suspect{}; p.Err() == nil; {
		select {
		case <-ticker.C:
			suspects = p.visitAwaited(suspects)
		case <-p.life.Done():
			return
		}
	}
}

// visitAwaited makes one round of the vigil, and returns the suspects for the next.
func (p *Plane) visitAwaited(suspects map[int]suspect) map[int]suspect {
	remaining := map[int]suspect{}
	for _, w := range p.account().Waits {
		if w.Peer < 0 || w.Peer == p.Rank() {
			continue
		}
		s := suspects[w.Peer]
		if !isGone(s.askErr) {
			s.askErr = p.checkOn(w.Peer)
			s.failures++
		} else if w.Age > s.age {
			s.age = w.Age
			s.sightings++
		}
		if s.askErr == nil {
			continue
		}
		remaining[w.Peer] = s
		// A job that was suspended as a whole spoils one question, and not two.
		if s.sightings == sightings || !isGone(s.askErr) && s.failures >= 2 {
			p.mesh.Convict(absent(w.Peer, s.askErr, tell([]hop{{rank: p.Rank(), wait: w}})))
		}
	}
	return remaining
}

// HasLeft reports whether a peer that cannot be reached has closed in good order. Only the first departure
// is made known, so it takes a closed door for one while there is no verdict: a death would bring that.
func (p *Plane) HasLeft(ctx context.Context, peer int) bool {
	p.listen(ctx)
	return p.Err() == nil && p.Departure() != nil && isGone(p.ask(ctx, peer, topicAccount, nil))
}

// checkOn returns nil if a peer answers, and adopts its verdict if it has one.
func (p *Plane) checkOn(peer int) error {
	ctx, cancel := context.WithTimeout(p.life, p.timeout/2)
	defer cancel()
	var a account
	err := p.ask(ctx, peer, topicAccount, &a)
	if err != nil && !isGone(err) {
		<-ctx.Done() // a host that cannot be reached gets as long as one that is silent
	}
	if err == nil && a.Verdict != nil {
		p.mesh.Convict(a.Verdict)
	}
	return err
}
