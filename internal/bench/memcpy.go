package bench

import (
	"context"
	"errors"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/kernels"
)

// memcpyRate returns the GB/s at which the device's own queued copies, cudaMemcpyAsync on a GPU, do
// a put's work between the same two windows. It is collective.
func (s *session) memcpyRate(ctx context.Context, bytes int) (float64, error) {
	work := func(int) (time.Duration, error) { return 0, nil }
	if s.t.Rank() == 0 {
		where, err := s.runner.Run(ctx, kernels.Locate, kernels.Shape{Blocks: 1, Threads: 1}, s.runner.Dst, s.last)
		if err != nil {
			return 0, err
		}
		work = func(count int) (time.Duration, error) {
			return s.timeCopies(ctx, device.Ptr(where.Value), bytes, count)
		}
	}
	count, err := s.calibrate(ctx, work)
	if err != nil {
		return 0, err
	}
	ns, err := s.median(ctx, work, count, 0)
	return float64(bytes) / ns, err
}

func (s *session) timeCopies(ctx context.Context, dst device.Ptr, bytes, count int) (time.Duration, error) {
	var events [2]*device.Event
	for i := range events {
		event, err := s.t.Device().NewEvent()
		if err != nil {
			return 0, err
		}
		defer event.Close()
		events[i] = event
	}
	stream := s.runner.Stream
	// A copy ahead of the clock keeps the device busy while the timed ones are queued.
	err := errors.Join(stream.Copy(dst, s.runner.Src.Ptr(), bytes), stream.Record(events[0]))
	for i := 0; i < count && err == nil; i++ {
		err = stream.Copy(dst, s.runner.Src.Ptr(), bytes)
	}
	if err := errors.Join(err, stream.Record(events[1]), stream.Sync(ctx)); err != nil {
		return 0, err
	}
	return events[1].Since(events[0])
}
