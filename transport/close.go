package transport

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/multipeer/multipeer/internal/abi/nvtx"
	"github.com/multipeer/multipeer/internal/waits"
)

// maxCloseTimeout is far more than aborted kernels need to end, even those that share a GPU by time slices.
const maxCloseTimeout = 10 * time.Second

// Close releases the transport and its windows. It is not collective. It does not fail the job, unless it cuts
// a kernel's wait or a collective call short. Peers can still receive what this rank has sent: those that map
// it keep their mappings, and data in its queues is delivered first.
//
// If the transport's failure began in a call of this rank's kernels, and no other call has returned it, Close
// returns it. That error matches [ErrBadOutput].
//
// Close first makes the waits of this rank's kernels fail, and frees nothing until all kernels that were
// launched through the device have ended. If they take longer than ten seconds, or than Config.Timeout if that
// is less, Close returns an error and the release goes on in the background. Close may be called again, and then
// waits again. While the job has not failed, a network peer that is cut off or stopped does not count against that
// limit: the rank's data and its farewell each get Config.Timeout to arrive. See [MultiPeerTransport.Hurry].
//
// In two cases it waits up to half that time for all ranks to close. One is that a buffer is still registered,
// which the caller may free next. The other is that the job has network peers or a multicast object, through
// which kernels cannot reach a rank that is gone. For a buffer that a team has registered, it waits only for the members,
// and for one that is registered alone it withdraws the tokens.
//
// Memory that was shared by [nvl.IPC] may be freed only after the peers have unmapped it. If they do not all
// close within half that time, it stays allocated until the process ends, with a warning. After a failure, Close
// waits only for mapped peers that are alive, and not for network peers.
func (t *MultiPeerTransport) Close() error {
	defer nvtx.Range("Close")()
	t.closeOnce.Do(func() {
		if t.checker != nil {
			sweeping, cancel := context.WithTimeout(context.Background(), t.closeTimeout/4)
			defer cancel()
			t.checker.Stop(sweeping)
		}
		t.health.BeginClose()
		timeout := t.closeTimeout
		go func() {
			defer close(t.releasing.done)
			defer t.stopAnswers()
			defer t.health.Calls.Begin(func() []waits.Wait {
				return []waits.Wait{{Peer: waits.NoPeer, What: "Close is waiting: " + t.releasing.waitsFor()}}
			}).End()
			if err := t.release(timeout); err != nil {
				t.closeErr = fmt.Errorf("rank %d: closing the transport: %w", t.job.Rank, err)
			}
		}()
	})
	if !t.releasing.await(t.closeTimeout) {
		return fmt.Errorf("rank %d: %s %v after Close; the transport's memory is released afterwards", t.job.Rank, t.releasing.waitsFor(), t.closeTimeout)
	}
	return t.closeErr
}

// Hurry makes Close, now or later, keep to its ten seconds whatever the network does. After an outage the peers may then
// take this rank for dead. Abort does the same.
func (t *MultiPeerTransport) Hurry() { t.job.Plane.Hurry() }

// release works on a transport at any point of its set-up, and goes on past errors. It first stops all that uses
// the rank's memory: the host's calls, the kernels, the networks and the peers. Then it frees the memory.
func (t *MultiPeerTransport) release(timeout time.Duration) error {
	t.collectives.stop()
	t.door.Close()
	t.spaces.stop()
	t.caller.stop()
	withdrawing, cancel := context.WithTimeout(context.Background(), timeout/2)
	defer cancel()
	errs := []error{t.windows.stopAlone(withdrawing)}
	if t.mapper != nil { // Exchange has begun, so there may be kernels
		errs = append(errs, t.job.Device.Drain(context.Background()))
		t.health.Poll()
	}
	t.releasing.step.Store("its networks have not stopped")
	if t.heap != nil {
		t.stopTokens()
	}
	if t.links != nil {
		t.links.Stop()
	}
	// After a failure the peers' kernels stop anyway, and a dead peer's memory may be gone.
	if v := t.view.Load(); v != nil && v.exchanged && t.job.Plane.Err() == nil {
		t.releasing.excuse(t.job.Plane.Patience(), func() { errs = append(errs, t.deliverQueued()) })
		if t.job.Plane.Err() == nil {
			errs = append(errs, t.links.MarkDeparted(), t.spaces.markDeparted())
		}
	}
	t.releasing.step.Store("the driver, which may wait for other kernels of the process, has not unmapped the peers' memory")
	t.inspector.stop()
	t.windows.markAllFreed()
	for _, c := range t.connectors {
		errs = append(errs, c.Unmap())
	}
	t.releasing.step.Store("its peers, proxies or helper process have not let go")
	mayFree := t.leaveJob()
	if t.links != nil {
		errs = append(errs, t.links.Close())
	}
	t.releasing.step.Store("the driver, which may wait for other kernels of the process, has not freed its memory")
	if t.lifetimes != nil {
		errs = append(errs, t.lifetimes.Close())
	}
	errs = append(errs, t.spaces.close(), t.caller.close(), t.health.Close())
	if !mayFree {
		t.job.Log.Warn("memory shared by legacy IPC stays allocated until the process ends, because peers may still use it")
		return errors.Join(errs...)
	}
	return errors.Join(append(errs, t.windows.afterLastRelease(t.freeMemory))...)
}

// freeMemory is the last step of release.
func (t *MultiPeerTransport) freeMemory() error {
	var errs []error
	if t.checker != nil {
		errs = append(errs, t.checker.Close())
	}
	if t.heap != nil {
		errs = append(errs, t.heap.Close())
	}
	for _, c := range t.connectors {
		errs = append(errs, c.Free())
	}
	if t.links != nil {
		errs = append(errs, t.links.FreeTables())
	}
	if t.rankState != nil {
		errs = append(errs, t.rankState.Free())
	}
	errs = append(errs, t.teams.close())
	if t.job.Device != nil {
		errs = append(errs, t.job.Device.FreeKept())
	}
	if t.deviceOwners.drop() {
		errs = append(errs, t.job.Device.Close())
	}
	return errors.Join(errs...)
}

// deliverQueued waits until what the rank's kernels have left in its queues has reached the peers, or the job fails.
func (t *MultiPeerTransport) deliverQueued() error {
	plane := t.job.Plane
	t.releasing.step.Store("its data is still on the way to its peers")
	ctx, cancel := context.WithTimeout(context.Background(), t.config.Timeout)
	defer cancel()
	go func() {
		select {
		case <-plane.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	err := t.links.Drain(ctx)
	// A peer that has left wants nothing more, and after the job's failure nobody waits for the data.
	if err == nil || plane.CheckForFault(ctx) != nil || plane.Departure() != nil {
		return nil
	}
	plane.Abort(err)
	return err
}

// leaveJob closes the control plane, after the closing barrier if the job needs one: see Close. It reports whether
// the rank's memory may be freed.
func (t *MultiPeerTransport) leaveJob() (mayFree bool) {
	plane := t.job.Plane
	defer t.releasing.excuse(plane.Patience(), t.sayFarewell)
	if t.mapper == nil {
		return true
	}
	jobUsesIPC, rankUsesIPC := t.mapper.SharesByIPC()
	var exposed bool
	var teamPeers []int
	if t.heap != nil {
		exposed, teamPeers = t.heap.NeedsPeersStopped()
	}
	exposed = exposed || rankUsesIPC
	deadline := time.Now().Add(t.closeTimeout / 2)
	all := (jobUsesIPC || exposed || t.view.Load().exchanged && t.links.InJob()) && plane.ClosingBarrier(time.Until(deadline))
	switch {
	case all:
	case exposed && plane.Err() != nil:
		all = plane.AwaitStopped(time.Until(deadline), t.NVLPeers())
	case len(teamPeers) > 0:
		plane.AwaitStopped(time.Until(deadline), teamPeers)
	}
	return all || !rankUsesIPC
}

// sayFarewell closes the control plane. If that has met an outage, the networks need their own time to come back, since
// they carry this rank's last answers.
func (t *MultiPeerTransport) sayFarewell() {
	plane := t.job.Plane
	_ = plane.Close() // which is always nil
	if plane.SatOutAnOutage() && t.links != nil {
		ctx, cancel := context.WithTimeout(plane.Patience(), t.config.Timeout/2)
		defer cancel()
		t.links.AwaitRepairs(ctx)
	}
}
