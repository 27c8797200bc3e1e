package control

import (
	"context"
	"time"
)

const (
	watchdogPeriod = 100 * time.Millisecond
	// ageIncreasesNeeded is how often the watchdog must see a kernel report a greater age of its wait, after the peer was
	// found gone, before it blames the peer. The first report may have been written before the peer left. The second
	// may rest on a poll from before then, which could not yet see the peer's last data. Only the third proves that the
	// kernel has polled since, and is still waiting.
	ageIncreasesNeeded = 3
)

// A suspect is a peer that is waited for, and has not answered.
type suspect struct {
	askErr       error
	failures     int
	age          time.Duration // of the wait, as last seen
	ageIncreases int           // how often age has grown
}

// runWatchdog checks on the peers that this rank's kernels wait for, once any rank has left in good order. There are
// two reasons. A rank that has left has sent all that it ever will, so a wait for it cannot end. And without it the
// mesh may have come apart, so that the news of a death no longer arrives.
func (p *Plane) runWatchdog() {
	select {
	case <-p.departed:
	case <-p.life.Done():
		return
	}
	ticker := time.NewTicker(watchdogPeriod)
	defer ticker.Stop()
	for suspects := map[int]suspect{}; p.Err() == nil; {
		select {
		case <-ticker.C:
			suspects = p.checkAwaited(suspects)
		case <-p.life.Done():
			return
		}
	}
}

// checkAwaited makes one round of the watchdog, and returns the suspects for the next.
func (p *Plane) checkAwaited(suspects map[int]suspect) map[int]suspect {
	remaining := map[int]suspect{}
	for _, w := range p.status().Waits {
		if w.Peer < 0 || w.Peer == p.Rank() {
			continue
		}
		s := suspects[w.Peer]
		if !isGone(s.askErr) {
			s.askErr = p.checkOn(w.Peer)
			s.failures++
		} else if w.Age > s.age && !w.OnNetwork {
			s.age = w.Age
			s.ageIncreases++
		}
		if s.askErr == nil {
			continue
		}
		remaining[w.Peer] = s
		// One query may time out because the whole job was suspended. Two in a row show a silent peer.
		if s.ageIncreases == ageIncreasesNeeded || !isGone(s.askErr) && s.failures >= 2 {
			p.declare(unansweredFault(w.Peer, s.askErr, describeChain([]hop{{rank: p.Rank(), wait: w}})))
		}
	}
	return remaining
}

// HasLeft reports whether a peer that cannot be reached has closed in good order. Only the first departure is made
// known to all ranks. So once there is one, a closed listener counts as a departure as long as the job has not failed,
// which a death would have made it do.
func (p *Plane) HasLeft(ctx context.Context, peer int) bool {
	p.awaitNews(ctx, faultGrace)
	return p.Err() == nil && p.Departure() != nil && isGone(p.ask(ctx, peer, topicStatus, nil))
}

// checkOn returns nil if a peer answers, and adopts its fault if it has one.
func (p *Plane) checkOn(peer int) error {
	ctx, cancel := context.WithTimeout(p.life, p.timeout/2)
	defer cancel()
	var theirs status
	err := p.ask(ctx, peer, topicStatus, &theirs)
	if err != nil && !isGone(err) {
		<-ctx.Done() // a host that cannot be reached gets as long as one that is silent
	}
	if err == nil && theirs.Fault != nil {
		p.declare(theirs.Fault)
	}
	return err
}
