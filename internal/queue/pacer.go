package queue

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// DefaultSpin is how long a proxy keeps a core after its last work, unless the rank says otherwise.
const DefaultSpin = 10 * time.Millisecond

const (
	// A sleep lasts a fixed share of the idle time so far, so it delays a request by no more than that share.
	// A wake-up costs up to 100 us in a virtual machine, which the longest sleep keeps under 2% of a core.
	sleepShare    = 16
	shortestSleep = 50 * time.Microsecond
	longestSleep  = 10 * time.Millisecond
)

// yieldAfter is how long a proxy spins before it offers its core to other threads. With many cores that is about
// a round trip. With few it is zero, because the work that the proxy waits for probably needs this core.
var yieldAfter = func() time.Duration {
	if runtime.NumCPU() <= 4 {
		return 0
	}
	return 50 * time.Microsecond
}()

// sharesThreads is false where Go has threads to spare for other goroutines. Yielding to them would only wake those threads.
var sharesThreads = runtime.GOMAXPROCS(0) < 8

// A Pacer is the idle policy of one proxy loop. A kernel cannot wake a thread, so a proxy must poll:
// it spins for a while after its last work or [Rouse], and then polls less and less often.
type Pacer struct {
	spin      time.Duration
	worked    bool
	rings     uint32 // of the alarm, at the last Idle
	idleSince time.Time
}

// NewPacer returns a pacer that spins for the given time after work, and not before the first.
func NewPacer(spin time.Duration) *Pacer { return &Pacer{spin: spin, rings: alarm.rings.Load()} }

// Worked notes that a pass of the loop found something to do.
func (p *Pacer) Worked() { p.worked = true }

// Idle notes that a pass found nothing, and returns how long the loop should now sleep: zero while it
// spins. A loop that can sleep on its descriptors then calls [Pacer.Sleep]; others call [Pacer.Pause].
func (p *Pacer) Idle() time.Duration {
	if rings := alarm.rings.Load(); p.worked || rings != p.rings {
		p.worked, p.rings, p.idleSince = false, rings, time.Now()
		return 0
	}
	idle := time.Since(p.idleSince)
	if idle >= p.spin {
		return min(max(idle/sleepShare, shortestSleep), longestSleep)
	}
	if idle >= yieldAfter {
		if sharesThreads {
			runtime.Gosched()
		}
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	}
	return 0
}

// Pause is [Pacer.Idle] and the sleep that it asks for.
func (p *Pacer) Pause() {
	if sleep := p.Idle(); sleep > 0 {
		p.Sleep(sleep, p.awaitRing, wakeAwaiters)
	}
}
