// Package bench measures the latency and bandwidth of a job's calls.
package bench

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/bytesize"
	"github.com/multipeer/multipeer/internal/kernels"
	"github.com/multipeer/multipeer/transport"
)

// A sample is one kernel that repeats the call until sampleTime has passed, which makes the clock's
// steps and the kernel's start negligible.
const (
	sampleTime = 2 * time.Millisecond
	minSamples = 9
	maxCount   = 1 << 20 // of calls in a sample
)

// session is one rank's part in a benchmark. Ranks with nothing to run wait on the CPU, and so
// leave a shared GPU to those that are timed.
type session struct {
	Options
	benchmark
	t         *transport.MultiPeerTransport
	runner    *kernels.Runner
	last      int  // rank
	mapped    bool // whether rank 0 maps the last
	maxBlocks int
}

// Run measures an exchanged transport that Options.Configure has shaped. It is collective. Wrong
// data shows in the report; after an error the caller must abort the transport.
func Run(ctx context.Context, t *transport.MultiPeerTransport, o Options) (*Report, error) {
	if err := o.Validate(t.Size()); err != nil {
		return nil, err
	}
	s := &session{Options: o, t: t, last: t.Size() - 1}
	s.benchmark, _ = o.benchmark()
	sizes, measureRow := o.sizes(), (*session).row
	if s.everyone {
		sizes = []bytesize.Size{0}
	}
	if s.measureRow != nil {
		measureRow = s.measureRow
	}
	if err := s.prepare(ctx, max(sizes[len(sizes)-1], wordBytes)); err != nil {
		return nil, err
	}
	info, pair := t.Device().Info(), t.Plan().Pair(0, s.last)
	report := &Report{
		Name: s.name, Call: s.call, Ranks: t.Size(), Device: info.Kind, DeviceName: info.Name,
		Peer: s.last, Transport: pair.Transport, Link: pair.Link, Everyone: s.everyone,
	}
	if s.name == "atomic" {
		report.Executor = t.AtomicExecutor(s.last).Kind
	}
	for i, size := range sizes {
		if o.Progress != nil {
			o.Progress(fmt.Sprint(s.name, " ", size), float64(i)/float64(len(sizes)))
		}
		row, err := measureRow(s, ctx, int(size), o.For/time.Duration(len(sizes)))
		if err != nil {
			return nil, fmt.Errorf("%s of %v: %w", s.name, size, err)
		}
		report.Rows = append(report.Rows, row)
	}
	report.judge()
	return report, nil
}

func (s *session) prepare(ctx context.Context, largest bytesize.Size) (err error) {
	for _, d := range s.t.Demotions() {
		if s.Strict && (s.everyone || d.A == 0 && d.B == s.last) {
			return fmt.Errorf("rank %d was demoted from its planned transport: %s", d.B, s.t.Reason(d.B))
		}
	}
	if s.first != nil {
		return nil // startup runs no kernel
	}
	// The host hands out memory that it does not have, and kills whoever then touches it.
	info, windows := s.t.Device().Info(), uint64(2)
	if info.Kind == device.Host && s.roundTrip() {
		windows = 4
	}
	if windows*uint64(largest) > info.Memory {
		return fmt.Errorf("%d windows of %v do not fit the %d MiB of %s; lower the largest size", windows, largest, info.Memory>>20, info.Name)
	}
	// Only its ends know whether the pair was demoted.
	mapped, err := kernels.Share(ctx, s.t, s.t.Queued(s.last) == nil)
	if err != nil {
		return err
	}
	s.mapped = mapped[0]
	if s.runner, err = kernels.NewRunner(ctx, s.t, int(largest)); err != nil {
		return err
	}
	return s.agreeOnBlocks(ctx)
}

// row measures one size, for at least the given time.
func (s *session) row(ctx context.Context, bytes int, least time.Duration) (Row, error) {
	shape := s.shape(bytes)
	call := func(count int) (time.Duration, error) { return s.launch(ctx, shape, bytes, count, 0) }
	count, err := s.calibrate(ctx, call)
	if err != nil {
		return Row{}, err
	}
	// New data only now, so that what is verified is what the timed calls moved.
	if err := s.fill(ctx, bytes); err != nil {
		return Row{}, err
	}
	ns, err := s.median(ctx, call, count, least)
	if err != nil {
		return Row{}, err
	}
	if s.roundTrip() {
		ns /= 2
	}
	row := newRow(bytes, ns, shape)
	if s.Cold > 0 {
		cold := func(count int) (time.Duration, error) { return s.launch(ctx, shape, bytes, count, s.Cold) }
		if ns, err = s.median(ctx, cold, 1, 0); err != nil {
			return Row{}, err
		}
		row.ColdMicroseconds = ns / 2 / 1e3
	}
	if row.Wrong, err = s.verify(ctx, bytes); err != nil {
		return Row{}, err
	}
	if s.kernel == kernels.Put && s.mapped {
		row.MemcpyGBps, err = s.memcpyRate(ctx, bytes)
	}
	return row, err
}

// launch runs this rank's side of `count` calls. It returns their time, or 0 if another rank's
// clock is the one that sees them complete.
func (s *session) launch(ctx context.Context, shape kernels.Shape, bytes, count int, quiet time.Duration) (time.Duration, error) {
	rank := s.t.Rank()
	if runs := rank == 0 || s.twoSided && rank == s.last; !runs {
		return 0, nil
	}
	result, err := s.runner.Run(ctx, s.kernel, shape, s.runner.Dst, s.runner.Src, s.last-rank, bytes, count, quiet)
	if timer := s.timer(); rank != timer {
		return 0, err
	}
	return result.Elapsed, err
}

func (s *session) timer() int {
	if s.twoSided && !s.roundTrip() {
		return s.last
	}
	return 0
}

// A workload makes `count` calls and returns their time on one rank, and 0 on the others.
type workload func(count int) (time.Duration, error)

// sample runs a workload once, and gives all ranks its time.
func (s *session) sample(ctx context.Context, work workload, count int) (time.Duration, error) {
	mine, err := work(count)
	if err != nil {
		return 0, err
	}
	all, err := kernels.Share(ctx, s.t, mine)
	if err != nil {
		return 0, err
	}
	return max(slices.Max(all), 1), nil
}

// calibrate warms up, and returns how many calls make a sample.
func (s *session) calibrate(ctx context.Context, work workload) (int, error) {
	if _, err := s.sample(ctx, work, 1); err != nil { // pays for first touches
		return 0, err
	}
	// One long sample may be a rank that was kept from running, so it takes two in a row.
	for count, long := 1, 0; ; {
		elapsed, err := s.sample(ctx, work, count)
		if err != nil {
			return 0, err
		}
		if elapsed < sampleTime && count < maxCount {
			count, long = min(count*int(min(sampleTime/elapsed+1, 16)), maxCount), 0
		} else if long++; long == 2 {
			return count, nil
		}
	}
}

// median returns the nanoseconds of one call in the median sample.
func (s *session) median(ctx context.Context, work workload, count int, least time.Duration) (float64, error) {
	var samples []time.Duration
	for len(samples) < minSamples || least > 0 {
		elapsed, err := s.sample(ctx, work, count)
		if err != nil {
			return 0, err
		}
		samples, least = append(samples, elapsed), least-elapsed
	}
	slices.Sort(samples)
	return float64(samples[len(samples)/2]) / float64(count), nil
}

// roles says whether this rank's Src is read, and whether its Dst is written.
func (s *session) roles() (source, target bool) {
	first, last := s.t.Rank() == 0, s.t.Rank() == s.last
	return first && s.forth || last && s.back, last && s.forth || first && s.back
}

// seed differs for each size and direction.
func seed(bytes, source int) uint64 { return uint64(bytes)<<24 | uint64(source) }

func (s *session) fill(ctx context.Context, bytes int) error {
	if source, _ := s.roles(); source {
		if err := s.runner.Fill(ctx, bytes, seed(bytes, s.t.Rank())); err != nil {
			return err
		}
		if s.filled != nil {
			s.filled(s.runner, bytes)
		}
	}
	return s.t.Barrier(ctx)
}

// verify returns the number of wrong bytes on all ranks.
func (s *session) verify(ctx context.Context, bytes int) (wrong int64, err error) {
	var mine int64
	if _, target := s.roles(); target {
		if mine, err = s.runner.Verify(ctx, bytes, seed(bytes, s.last-s.t.Rank())); err != nil {
			return 0, err
		}
	}
	return s.sum(ctx, mine)
}

// sum adds up a number of each rank's.
func (s *session) sum(ctx context.Context, mine int64) (total int64, err error) {
	all, err := kernels.Share(ctx, s.t, mine)
	for _, n := range all {
		total += n
	}
	return total, err
}
