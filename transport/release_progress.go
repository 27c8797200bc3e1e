package transport

import (
	"cmp"
	"sync/atomic"
	"time"
)

// releaseProgress tells Close how far the release has come, which runs on a goroutine of its own.
type releaseProgress struct {
	done    chan struct{}
	step    atomic.Value       // a string: see waitsFor
	excuses chan time.Duration // holds the sum of the excused steps, except during one
}

func newReleaseProgress() *releaseProgress {
	p := &releaseProgress{done: make(chan struct{}), excuses: make(chan time.Duration, 1)}
	p.excuses <- 0
	return p
}

// waitsFor says what a release that has not ended is waiting for.
func (p *releaseProgress) waitsFor() string {
	step, _ := p.step.Load().(string)
	return cmp.Or(step, "kernels still run on its device")
}

// excused runs a step that an outage of the network may prolong, and that has a deadline of its own.
func (p *releaseProgress) excused(step func()) {
	sum, start := <-p.excuses, time.Now()
	step()
	p.excuses <- sum + time.Since(start)
}

// await reports whether the release ends within the limit, against which excused steps do not count.
func (p *releaseProgress) await(limit time.Duration) bool {
	start := time.Now()
	for allowed := limit; time.Since(start) < allowed; {
		select {
		case <-p.done:
			return true
		case <-time.After(allowed - time.Since(start)):
		}
		sum := <-p.excuses
		p.excuses <- sum
		allowed = limit + sum
	}
	return false
}
