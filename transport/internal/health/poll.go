package health

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/layout"
)

func (m *Monitor) pollUntilFailure() {
	ticker := time.NewTicker(pollPeriod)
	defer ticker.Stop()
	for {
		select {
		case <-m.stop:
			return
		case <-m.plane.Done():
			m.Fail(m.plane.Err())
			return
		case <-ticker.C:
			m.collectWaits()
			m.pollSpaces()
			m.Poll()
		}
	}
}

// Poll fails the transport if the job has failed, a link has failed, or a call of one of the rank's kernels has.
// In the last two cases it first seeks the rank at fault, which can take seconds.
func (m *Monitor) Poll() {
	defer m.PausePolls()()
	if m.plane.Err() == nil {
		m.declareFault()
	}
	if failure := m.plane.Err(); failure != nil {
		m.Fail(failure)
	}
}

// PausePolls makes every poll wait until resume is called.
func (m *Monitor) PausePolls() (resume func()) {
	m.polling.Lock()
	return m.polling.Unlock
}

// declareFault fails the job if this rank has a failed link or a failed call. A wait that Close has cut short
// counts too, because peers may be waiting for the rest of that kernel's work.
func (m *Monitor) declareFault() {
	fault := m.kernelFault()
	// The lack is noted before it fails any call, so it is read after the call's failure.
	if lack := m.lack.Load(); lack != nil && m.life.Err() == nil {
		m.plane.Abort(*lack)
		return
	}
	isNetwork := fault != nil && fault.Code == layout.Network
	if isNetwork {
		m.LinkFailed(fault.Peer, fault)
	}
	switch links := m.linkFailures(); {
	case len(links) > 0 && (isNetwork || m.life.Err() == nil):
		m.plane.BlameLink(links[0].peer)
	case fault == nil:
	case fault.PeerHadClosed():
		m.plane.Blame(fault.Peer, fmt.Sprintf("closed its transport too early: on rank %d %v", m.plane.Rank(), fault))
	case fault.Wait == layout.WaitRefused, fault.Wait == layout.WaitWord && fault.Code == layout.Timeout: // no one peer is awaited
		m.plane.Abort(fault)
	case fault.Wait == layout.WaitCallsDiffer: // the kernel has already picked the rank at fault
		m.plane.Blame(fault.Peer, explainMisuse(fault.Peer, &fault.Details))
	case fault.Code == layout.Timeout:
		m.plane.BlameWait(awaitedPeers(fault, nil)[0])
	case fault.Code == layout.Aborted && isOrderlyClose(context.Cause(m.life)):
		m.plane.Abort(fmt.Errorf("closed its transport too early: %w", fault))
	default:
		m.kernelAborted.Store(fault.Code == layout.Aborted && m.life.Err() == nil)
		m.plane.Abort(fault)
	}
}

type failedLink struct {
	peer  int
	cause error
}

// LinkFailed notes that the link to a peer is broken for good. It returns at once, and the next poll fails the job.
func (m *Monitor) LinkFailed(peer int, cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.ContainsFunc(m.failedLinks, func(l failedLink) bool { return l.peer == peer }) {
		m.failedLinks = append(m.failedLinks, failedLink{peer, cause})
	}
}

// Exhausted notes that the rank lacks memory or descriptors. It returns at once. The job then fails with this
// rank at fault, without waiting for the next poll, by which a peer might have found only a broken link.
func (m *Monitor) Exhausted(cause error) {
	if m.lack.CompareAndSwap(nil, &cause) {
		m.goroutines.Go(m.Poll)
	}
}

func (m *Monitor) linkFailures() []failedLink {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.failedLinks
}

// problems is this rank's answer to a rank that seeks the one at fault.
func (m *Monitor) problems() control.Problems {
	links := m.linkFailures()
	problems := control.Problems{Waits: awaitedPeers(m.kernelFault(), m.LongWaits()), BrokenLinks: len(links)}
	if len(links) > 0 {
		problems.LinkFailure = fmt.Sprintf("its link to rank %d failed: %v", links[0].peer, links[0].cause)
	}
	if len(links) > 1 {
		problems.LinkFailure += fmt.Sprintf("; so did %d more of its links", len(links)-1)
	}
	return problems
}
