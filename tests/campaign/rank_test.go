package campaign_test

import (
	"context"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/testkit/ranktest"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

const (
	blocks       = 2
	stagingBytes = 64 << 10
	checkBytes   = 192 << 10              // the most whose messages need no receiver
	windowBytes  = 512 << 10              // several times round the staging ring
	proxySpin    = 100 * time.Microsecond // many trials share the cores
)

// A report is what a rank sends at its end, unless it is killed.
type report struct {
	Err, CloseErr string
	FailedAt      time.Time // when the call that failed returned
	Verified      int64     // bytes that calls reported as delivered
	Wrong         int64     // and how many of them were not
	Leaks         []string

	Survivors []int
	ShrinkErr string
}

// A rank is one process of a trial.
type rank struct {
	trial
	number   int
	events   *json.Encoder
	device   *device.Device // nil where the transport opens its own
	cancel   context.CancelCauseFunc
	stage    atomic.Int32
	current  atomic.Pointer[transport.MultiPeerTransport]
	injector injector
	report   report
}

// runRank is the whole of a rank's process.
func runRank(t *testing.T, description string) {
	r := &rank{events: json.NewEncoder(os.NewFile(eventsFD, "events"))}
	require.NoError(t, json.Unmarshal([]byte(description), &r.trial))
	var err error
	r.number, err = env.Rank.Int(0, 0, r.Ranks)
	require.NoError(t, err)
	if r.Device == device.CUDA { // making a context takes longer than the deadlines here
		r.device, err = device.Open(device.Options{Kind: r.Device})
		require.NoError(t, err)
	}
	r.injector = injector{rank: r, inherited: descriptors(), done: make(chan struct{})}
	running, held := goleak.IgnoreCurrent(), ranktest.Holdings(t)

	require.NoError(t, r.events.Encode(event{Ready: true}))
	_, _ = os.Stdin.Read(make([]byte, 1)) // it ends when all ranks are ready
	ctx, cancel := context.WithCancelCause(t.Context())
	r.cancel = cancel
	r.run(ctx)
	r.injector.finish()
	cancel(nil)

	if err := goleak.Find(running); err != nil {
		r.report.Leaks = append(r.report.Leaks, err.Error())
	}
	// A driver keeps descriptors of the GPU for good. The stub driver's tests count what is made with them.
	r.report.Leaks = append(r.report.Leaks, slices.DeleteFunc(ranktest.HeldSince(t, held), func(held string) bool {
		return r.Device == device.CUDA && !strings.Contains(held, "socket:")
	})...)
	require.NoError(t, r.events.Encode(event{Report: &r.report}))
}

func (r *rank) run(ctx context.Context) {
	err := r.work(ctx)
	if err == nil && r.Fault == blackout && r.Stage == closing && r.hostOf(r.number) != r.hostOf(r.Victim) {
		time.Sleep(r.Length + r.Deadline/2) // by when it would have taken the victim for dead
		err = r.current.Load().Err()
	}
	if err != nil {
		r.report.Err, r.report.FailedAt = err.Error(), time.Now()
	}
	var recoveryErr error
	switch t := r.current.Load(); {
	case r.number == r.Ranks:
		recoveryErr = r.join(ctx)
	case err == nil && r.Fault == killInGrow:
		recoveryErr = r.grow(ctx, t)
	case err != nil && t != nil && r.Shrink && (!r.isVictim(r.number) || r.number == r.Second):
		if r.Fault == killTwo {
			r.injector.finish() // so that a second victim is in no final group
		}
		if r.Fault != killTwo || r.number != r.Second {
			recoveryErr = r.goOn(ctx, t)
		}
	}
	if recoveryErr != nil {
		r.report.ShrinkErr = recoveryErr.Error()
	}
	t := r.current.Load()
	if t == nil {
		return
	}
	_ = r.enter(closing) // leaving now is no fault
	if err := closeFully(t); err != nil {
		r.report.CloseErr = err.Error()
	}
	r.stage.Store(int32(closed))
}

// closeFully waits for a release that has outlasted its Close.
func closeFully(t *transport.MultiPeerTransport) error {
	for {
		if err := t.Close(); err == nil || !strings.Contains(err.Error(), "after Close") {
			return err
		}
	}
}

func (r *rank) enter(s stage) error {
	r.stage.Store(int32(s))
	if s == r.Stage && (r.number == r.Victim || r.number == r.Second && r.Fault == killTwo) {
		return r.injector.arm()
	}
	return nil
}

func (r *rank) work(ctx context.Context) error {
	if r.number == r.Ranks {
		return nil // it joins later
	}
	t, err := r.open(ctx)
	if err != nil {
		return err
	}
	r.current.Store(t)
	if err := r.enter(exchanging); err != nil {
		return err
	}
	if err := t.Exchange(ctx); err != nil {
		return err
	}
	if err := r.enter(allocating); err != nil {
		return err
	}
	runner, err := prepare(ctx, t)
	for round := firstRound; err == nil && round <= lastRound; round++ {
		if err = r.enter(round); err == nil {
			err = r.passData(ctx, runner, round)
		}
	}
	return err
}

func (r *rank) open(ctx context.Context) (*transport.MultiPeerTransport, error) {
	_ = r.enter(meeting) // no fault of these two stages is the program's
	boot, err := bootstrap.FromEnv(ctx)
	if err != nil {
		return nil, err
	}
	defer boot.Close()
	_ = r.enter(discovering)
	return transport.New(ctx, boot, r.config())
}

func (r *rank) config() transport.Config {
	config := transport.Config{
		Device: r.device, Channels: blocks, StagingBytes: stagingBytes, WaitTimeout: transport.NoTimeout, ProxySpin: proxySpin,
		Topology: topology.Settings{HostID: r.hostName(r.number), Networks: []topology.Transport{topology.TCP}},
	}
	if r.device == nil {
		config.DeviceKind = r.Device
	}
	if r.Fault == idle {
		config.WaitTimeout = r.Deadline
	}
	return config
}
