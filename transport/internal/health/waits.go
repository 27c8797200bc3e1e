package health

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/waits"
)

const (
	// waitExpiry is how long a wait counts as pending after its kernel last reported it. A kernel does not say
	// when a wait ends, and it may be silent for a while if it shares its GPU or core.
	waitExpiry = 500 * time.Millisecond
	// stuckAfter is the age from which a wait passes blame on to its peer. A rank that makes progress through
	// many shorter waits is not stuck.
	stuckAfter = 100 * time.Millisecond
	// maxAwaitedPeers bounds the peers that a rank names as keeping it waiting.
	maxAwaitedPeers = 8
)

// LongWaits returns the long waits of the rank's kernels, the longest first. After a failure they stay as they
// were then.
func (m *Monitor) LongWaits() []layout.LongWait {
	m.collectWaits()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.waits.list()
}

// State returns what the rank's host calls and kernels wait for, and the transport's failure. It returns at once, needs no
// driver, and does not count as telling the program.
func (m *Monitor) State() (list []waits.Wait, failure error) {
	list = m.Calls.List()
	if failure = context.Cause(m.life); isOrderlyClose(failure) {
		failure = nil
	}
	if m.life.Err() == nil {
		for _, w := range m.LongWaits() {
			list = append(list, KernelWait(w.Peer, w.Activity(), w.Want, w.Seen, w.Age))
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.syncWatch != nil {
		if age := m.syncWatch.AwaitedFor(); age > 0 {
			list = append(list, waits.Wait{Peer: waits.NoPeer, What: "Sync is waiting for the device", Age: age})
		}
	}
	return list, failure
}

// KernelWait puts a kernel's long wait in words.
func KernelWait(peer int, activity string, want, seen uint64, age time.Duration) waits.Wait {
	return waits.Wait{Peer: peer, What: fmt.Sprintf("a kernel is %s (wanted %d, saw %d)", activity, want, seen), Age: age}
}

// collectWaits takes the kernels' new reports from the host page.
func (m *Monitor) collectWaits() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.page != nil && m.life.Err() == nil {
		m.waits.update(m.page.TakeLongWaits())
	}
}

// recentWaits holds the latest report of each long wait.
type recentWaits map[waitKey]waitReport

type waitKey struct {
	wait        layout.Wait
	peer, index int
}

type waitReport struct {
	wait      layout.LongWait
	collected time.Time
}

// update adds new reports and drops the expired ones. Of several new reports of one wait, it keeps the oldest wait.
func (r recentWaits) update(reports []layout.LongWait) {
	now := time.Now()
	for _, report := range reports {
		key := waitKey{report.Wait, report.Peer, report.Index}
		if known := r[key]; known.collected != now || report.Age > known.wait.Age {
			r[key] = waitReport{report, now}
		}
	}
	maps.DeleteFunc(r, func(_ waitKey, report waitReport) bool { return now.Sub(report.collected) > waitExpiry })
}

func (r recentWaits) list() []layout.LongWait {
	list := make([]layout.LongWait, 0, len(r))
	for _, report := range r {
		list = append(list, report.wait)
	}
	slices.SortFunc(list, func(a, b layout.LongWait) int { return cmp.Compare(b.Age, a.Age) })
	return list
}

// awaitedPeers returns one wait for each peer that keeps the rank's kernels waiting. A wait that has timed out
// comes first, and the others follow from the longest down.
func awaitedPeers(fault *layout.Fault, pending []layout.LongWait) (awaited []control.Wait) {
	if fault != nil && fault.Code == layout.Timeout {
		awaited = append(awaited, control.Wait{Peer: fault.Peer, Text: fault.Error()})
	}
	for _, w := range pending {
		if w.Age < stuckAfter || len(awaited) == maxAwaitedPeers {
			break
		}
		if !slices.ContainsFunc(awaited, func(other control.Wait) bool { return other.Peer == w.Peer }) {
			awaited = append(awaited, control.Wait{
				Peer: w.Peer, Text: "a kernel has been " + w.String(), Age: w.Age, OnNetwork: w.Wait == layout.WaitCompletion,
			})
		}
	}
	return awaited
}
