package transport

import "github.com/multipeer/multipeer/device"

// PeerPtr returns the address at which this rank's device sees a rank's part. It is 0 if that rank is
// not mapped here, or the window has been freed.
func (w *Window) PeerPtr(rank int) device.Ptr {
	if w.freed.Load() || !w.segment.transport.inJob(rank) || w.segment.mapped[rank] == 0 {
		return 0
	}
	return w.segment.mapped[rank].Add(int(w.arg.Offset))
}
