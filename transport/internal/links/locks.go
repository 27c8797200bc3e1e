package links

import (
	"context"
	"fmt"
	"slices"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/topology"
)

// A NIC has no atomics on 4 bytes, so kernels make those under a lock in the owner's memory: see
// multipeer/detail/atomic.cuh. All peers take the same locks, by whichever network they reach that NIC.

func isNIC(e topology.Executor) bool { return e.Kind == topology.ExecutorNIC }

// shareLocks tells kernels where the locks are. It is collective, but its error may be this rank's alone.
func (s *Set) shareLocks(ctx context.Context) error {
	if !slices.ContainsFunc(s.executors, isNIC) {
		return nil
	}
	mine, err := s.offerLocks()
	offers, err := control.Gather(ctx, s.Plane, "share the locks for atomics", mine, err)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for peer, offer := range offers {
		l, ok := s.atomicLink(peer)
		if !ok || !isNIC(s.Executor(peer)) {
			continue
		}
		region, err := l.regionOf(l.kind, nil, Remote{Offer: offer})
		if err != nil {
			return err
		}
		at := device.Ptr(l.entry().State).Add(layout.RemoteOffset + int(unsafe.Offsetof(layout.Remote{}.Locks)))
		if err := s.Device.Write(at, layout.Bytes(layout.Locks{Address: region.Remote, Key: region.Keys[0].Remote})); err != nil {
			return err
		}
	}
	return nil
}

// offerLocks makes this rank's locks, if it needs any. Close ends their registration, and FreeTables frees them.
func (s *Set) offerLocks() (_ Offer, err error) {
	if !isNIC(s.Executor(s.Rank)) {
		return Offer{}, nil
	}
	var locks queue.Buffer
	if s.lockMemory, locks, err = queue.AllocForNIC(s.Device, s.Device.AllocPrivate, 8*layout.AtomicLocks); err != nil {
		return nil, fmt.Errorf("no memory for the locks of atomics: %w", err)
	}
	r, err := s.Register(locks)
	if err != nil {
		return nil, err
	}
	return r.Offer(), nil
}
