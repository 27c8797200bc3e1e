// Package ranktest runs the body of a test as the ranks of a job, on goroutines or in processes.
package ranktest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/testkit/stubhost"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport"
)

// holdGPU keeps the GPU's context from test to test. Making one takes a second.
var holdGPU = sync.OnceValues(func() (*device.Device, error) { return device.Open(device.Options{Kind: device.CUDA}) })

// A Mode says what a rank is.
type Mode string

// The modes.
const (
	Goroutines Mode = "goroutines"
	// Processes runs the test binary again for each rank, up to the same call of Run in the same test.
	// So the test's code before that call runs in every rank, and the ranks share no variables.
	Processes Mode = "processes"
)

// A Job describes the ranks of a test. Only Ranks is required.
type Job struct {
	Ranks  int
	Mode   Mode        // Goroutines by default
	Device device.Kind // the host by default; without a GPU, CUDA skips the test
	GPU    string      // of all ranks, where the device is CUDA; by default each takes its own
	Paths  Paths       // Mapped by default
	// Config gives each rank's Config. Its device and logger are filled in if it has none.
	Config func(rank int) transport.Config
	// Timeout bounds each rank's context: a minute by default, and three if the network is named, as it is under emulation.
	Timeout time.Duration

	machine *stubhost.Host
}

// A Rank is the test of one rank.
type Rank struct {
	*testing.T
	Ctx        context.Context // also ends when another rank of this process fails
	Boot       bootstrap.Bootstrap
	Rank, Size int
	Job        Job
	// Machine, unless it is nil, is the made-up host on which Config and New put the rank.
	Machine *stubhost.Host
}

// Run runs body as every rank, and returns when all have ended.
func Run(t *testing.T, job Job, body func(*Rank)) {
	t.Helper()
	job.Mode, job.Device, job.Timeout = cmp.Or(job.Mode, Goroutines), cmp.Or(job.Device, device.Host), cmp.Or(job.Timeout, defaultTimeout())
	job.Paths = cmp.Or(job.Paths, Mapped)
	call := nextCall(t)
	if wanted, isChild := os.LookupEnv(callVariable); isChild {
		if call == wanted {
			runAsChild(t, job, body)
		}
		return
	}
	job.machine = job.standInMachine(t)
	if job.Device != device.CUDA {
		testenv.WithoutGPU(t)
	} else if _, err := holdGPU(); err != nil {
		testenv.NoGPU(t, err)
	}
	if job.Mode == Processes {
		runProcesses(t, job, call)
	} else {
		runGoroutines(t, job, body)
	}
}

// Each runs body as the given number of ranks, in a subtest for each variant: see [Everywhere].
func Each(t *testing.T, ranks int, body func(*Rank)) {
	t.Helper()
	Everywhere(t, Job{Ranks: ranks}, body)
}

// Everywhere runs the job in a subtest for each device, mode and kind of paths, or for those that it
// names. To save time, jobs with network peers run in one mode.
func Everywhere(t *testing.T, job Job, body func(*Rank)) {
	t.Helper()
	for _, kind := range []device.Kind{device.Host, device.CUDA} {
		if cmp.Or(job.Device, kind) != kind {
			continue
		}
		for _, paths := range job.variants() {
			one, modes, suffix := job, []Mode{Goroutines, Processes}, ""
			if paths != Mapped {
				modes, suffix = modes[:1], fmt.Sprint("-", paths)
			}
			if job.Mode != "" {
				modes = []Mode{job.Mode}
			}
			for _, mode := range modes {
				one.Device, one.Mode, one.Paths = kind, mode, paths
				t.Run(fmt.Sprint(kind, "-", mode, suffix), func(t *testing.T) { Run(t, one, body) })
			}
		}
	}
}

func runGoroutines(t *testing.T, job Job, body func(*Rank)) {
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	// The deadline's abort releases a rank that is stuck in the driver, so look just before it.
	stalled := time.AfterFunc(job.Timeout*19/20, func() { describeStall(ctx) })
	defer stalled.Stop()
	var ranks sync.WaitGroup
	for rank, boot := range bootstrap.InProcess(job.Ranks) {
		ranks.Go(func() {
			if !t.Run(fmt.Sprint("rank", rank), func(t *testing.T) { runRank(ctx, t, job, boot, body) }) {
				cancel(fmt.Errorf("the test failed on rank %d", rank))
			}
		})
	}
	ranks.Wait()
}

// describeStall prints the goroutines and what each rank waits for. The latter tells a kernel that waits from one that has not started.
func describeStall(ctx context.Context) {
	_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
	survey, err := waits.Ask(ctx, os.Getpid())
	_ = json.NewEncoder(os.Stderr).Encode(survey)
	if err != nil {
		fmt.Fprintln(os.Stderr, "asking the ranks what they wait for:", err)
	}
}

func runRank(ctx context.Context, t *testing.T, job Job, boot bootstrap.Bootstrap, body func(*Rank)) {
	ctx, cancel := context.WithTimeout(ctx, job.Timeout)
	t.Cleanup(func() {
		cancel()
		require.NoError(t, boot.Close())
	})
	body(&Rank{T: t, Ctx: ctx, Boot: boot, Rank: boot.Rank(), Size: boot.Size(), Job: job, Machine: job.machine})
}

// Config returns the job's Config for this rank.
func (r *Rank) Config() transport.Config {
	var config transport.Config
	if r.Job.Config != nil {
		config = r.Job.Config(r.Rank)
	}
	if config.Device == nil {
		config.DeviceKind = cmp.Or(config.DeviceKind, r.Job.Device)
		if config.DeviceKind == device.CUDA {
			config.GPU = cmp.Or(config.GPU, r.Job.GPU)
		}
	}
	r.place(&config.Topology)
	r.useMachine(&config)
	if config.Logger == nil {
		config.Logger = slog.New(slog.NewTextHandler(r.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	}
	return config
}

func (r *Rank) useMachine(config *transport.Config) {
	if r.Machine != nil {
		r.Machine.Use(&config.Topology)
	}
}

// Transport returns a new, connected transport. See [Rank.New].
func (r *Rank) Transport() *transport.MultiPeerTransport {
	r.Helper()
	t := r.New(r.Config())
	require.NoError(r, t.Exchange(r.Ctx))
	return t
}

// New returns a transport that is not yet connected. It is closed when the rank's test ends, and
// aborted first if that has failed, so that no peer's kernel waits on.
func (r *Rank) New(config transport.Config) *transport.MultiPeerTransport {
	r.Helper()
	r.useMachine(&config)
	t, err := transport.New(r.Ctx, r.Boot, config)
	require.NoError(r, err)
	stop := context.AfterFunc(r.Ctx, func() { t.Abort(context.Cause(r.Ctx)) })
	r.Cleanup(func() {
		if stop(); r.Failed() {
			t.Abort(errors.New("its test failed"))
		}
		if !assert.NoError(r, t.Close()) {
			_ = pprof.Lookup("goroutine").WriteTo(r.Output(), 1) // which shows where a release is stuck
		}
	})
	return t
}

// Barrier returns when all ranks have called it, whatever has become of their transports.
func (r *Rank) Barrier() {
	r.Helper()
	_, err := r.Boot.AllGather(r.Ctx, nil)
	require.NoError(r, err)
}
