package transport

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// releaseProgress tells Close how far the release has come, which runs on a goroutine of its own.
type releaseProgress struct {
	done       chan struct{}
	step       atomic.Value  // a string: see waitsFor
	excusing   chan struct{} // full during an excused step
	excusedFor atomic.Int64  // the time of those that have ended
}

func newReleaseProgress() *releaseProgress {
	return &releaseProgress{done: make(chan struct{}), excusing: make(chan struct{}, 1)}
}

// waitsFor says what a release that has not ended is waiting for.
func (p *releaseProgress) waitsFor() string {
	step, _ := p.step.Load().(string)
	return cmp.Or(step, "kernels still run on its device")
}

// excuse runs a step that an outage of the network may prolong, and that has a deadline of its own. It is excused
// until patience ends.
func (p *releaseProgress) excuse(patience context.Context, step func()) {
	p.excusing <- struct{}{}
	start := time.Now()
	end := sync.OnceFunc(func() {
		p.excusedFor.Add(int64(time.Since(start)))
		<-p.excusing
	})
	defer end()
	defer context.AfterFunc(patience, end)()
	step()
}

// await reports whether the release ends within the limit, against which excused steps do not count.
func (p *releaseProgress) await(limit time.Duration) bool {
	start, before := time.Now(), p.excusedFor.Load()
	for allowed := limit; time.Since(start) < allowed; {
		select {
		case <-p.done:
			return true
		case <-time.After(allowed - time.Since(start)):
		}
		p.excusing <- struct{}{}
		allowed = limit + time.Duration(p.excusedFor.Load()-before)
		<-p.excusing
	}
	return false
}
