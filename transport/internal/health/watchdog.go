package health

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
)

// Under transport.EndProcess, a call that fails on one of the program's own streams does not return. It is
// "held", so that nothing behind it on the stream can use its output. This file ends the process if the program
// does not come to learn of the failure.

const (
	// printTimeout bounds the exit message, in case nobody reads standard error.
	printTimeout = time.Second
	// kernelExitTime is the time that released kernels get to end before a client of MPS exits.
	kernelExitTime = 500 * time.Millisecond
	// exitStatus is that of a process which the watchdog has ended.
	exitStatus = 1
)

// HoldsACall reports whether a call is held, and the program has not acknowledged the failure.
func (m *Monitor) HoldsACall() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.holdsACallLocked()
}

func (m *Monitor) holdsACallLocked() bool {
	return m.page != nil && m.page.Held() && !m.acknowledged && !m.Closed()
}

// BeginBlockingCall notes a host call that waits for the device, and so may be waiting behind a held call. The
// watchdog releases held calls for its sake. So the caller must call end, and then return the result of
// [Monitor.Acknowledge] to the program.
func (m *Monitor) BeginBlockingCall() (end func()) {
	m.blockingCalls.Add(1)
	return func() { m.blockingCalls.Add(-1) }
}

// StartWatchdog makes the process end if a call stays held for the grace period. It must follow AttachKernels.
func (m *Monitor) StartWatchdog(info device.Info, gracePeriod time.Duration) {
	if mayBeMPSClient(info) {
		m.exiter = newExiter()
	}
	m.goroutines.Go(func() { m.watchdog(gracePeriod, func() { m.Exit(exitStatus) }) })
}

// Exit ends the process. A client of MPS that has a watchdog ends its kernels first.
func (m *Monitor) Exit(status int) {
	if m.exiter != nil {
		m.exiter.exit(status, livePages.lockAndListEndWords(), kernelExitTime)
	}
	os.Exit(status)
}

// mayBeMPSClient is also true for drivers before CUDA 12.3, which do not tell.
func mayBeMPSClient(info device.Info) bool {
	return info.MPS || info.Kind == device.CUDA && info.DriverVersion < 12030
}

// watchdog calls neither the driver nor the program, since either may be waiting for the held kernel.
func (m *Monitor) watchdog(gracePeriod time.Duration, exit func()) {
	ticker := time.NewTicker(pollPeriod)
	defer ticker.Stop()
	heldSince := map[*Space]time.Time{} // the key nil is the transport
	// The caller holds mu, so that nothing can release the call once the process is to end.
	exitIfOverdue := func(s *Space, failure error) {
		if since, held := heldSince[s]; !held {
			heldSince[s] = time.Now()
		} else if time.Since(since) >= gracePeriod {
			printExitMessage(m.plane.Rank(), failure)
			exit()
		}
	}
	for {
		select {
		case <-m.stop:
			return
		case <-ticker.C:
		}
		m.mu.Lock()
		switch {
		case !m.holdsACallLocked():
		case m.life.Err() == nil: // the other ranks have yet to be told of the failure
		case m.syncWatch.Awaited() || m.blockingCalls.Load() > 0:
			m.releaseHeldCalls() // that wait may need the held stream to end, and it will return the failure
		default:
			exitIfOverdue(nil, context.Cause(m.life))
		}
		for s := range m.spaces {
			switch {
			case s.page == nil || !s.page.Held() || s.released:
				delete(heldSince, s)
			case s.life.Err() == nil:
			case s.scope.Awaited(!s.reported.Load()) || s.blockingCalls.Load() > 0:
				s.releaseLocked(true)
			default:
				exitIfOverdue(s, s.causeLocked())
			}
		}
		m.mu.Unlock()
	}
}

func printExitMessage(rank int, failure error) {
	printed := make(chan struct{})
	go func() {
		defer close(printed)
		fmt.Fprintf(os.Stderr, "multipeer: %v\n"+
			"multipeer: rank %d ends its process, because a call on one of the program's own streams has failed, and the "+
			"program would go on with its output. To check for failures yourself, set on_failure=\"raise\" in Python, "+
			"or leave the setting at its default in Go and C.\n", failure, rank)
	}()
	select {
	case <-printed:
	case <-time.After(printTimeout):
	}
}

// livePages has the host pages of all transports in the process. A client of MPS must end the kernels of all of
// them before it exits.
var livePages = pageSet{pages: map[*layout.StatusPage]struct{}{}}

type pageSet struct {
	mu    sync.Mutex
	pages map[*layout.StatusPage]struct{}
}

func (s *pageSet) add(page *layout.StatusPage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pages[page] = struct{}{}
}

func (s *pageSet) remove(page *layout.StatusPage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.pages, page)
}

// lockAndListEndWords returns the words that, once set to 1, end every waiting or held kernel. It keeps the lock,
// so that no page is freed before the process exits.
func (s *pageSet) lockAndListEndWords() (words []*uint32) {
	s.mu.Lock()
	for page := range s.pages {
		words = append(words, page.EndWords()...)
	}
	return words
}
