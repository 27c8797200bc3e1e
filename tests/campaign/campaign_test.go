// Package campaign_test injects faults into real rank processes, at random moments of set-up, traffic and
// close, and checks what docs/failures.md guarantees. By default it tries each fault once. The long run is
//
//	go test ./tests/campaign -run Campaign -v -timeout 1h -cases 1000
//
// and a case that has failed runs again with -seed N -cases 1.
package campaign_test

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

var (
	cases     = flag.Int("cases", 0, "how many cases to run; by default one for each fault, or three with -short")
	firstSeed = flag.Uint64("seed", 0, "the seed of the first case; the others follow")
	only      = flag.String("faults", "", "a comma list of the faults to try in turn; by default all")
	withHosts = flag.Bool("namespaces", false, "also try the faults that need unshare, nsenter and ip")
	kind      = flag.String("device", string(device.Host), "host or cuda")
	mostRanks = flag.Int("ranks", 5, "the most ranks of a case")
	together  = flag.Int("together", 8, "how many cases run at once")
	deadline  = flag.Duration("deadline", 3*time.Second, "the Timeout of the cases that need one")
	hangLimit = flag.Duration("hang", 2*time.Minute, "how long a case may take")
	budget    = flag.Duration("budget", 24*time.Hour, "when to give up the cases that are left")
)

func TestCampaign(t *testing.T) {
	if description, isRank := os.LookupEnv(trialVariable); isRank {
		runRank(t, description)
		return
	}
	among, count := chosenFaults(t), cmp.Or(*cases, fullOrShort(len(faults), 3))
	on, err := device.ParseKind(*kind)
	require.NoError(t, err)
	require.True(t, *mostRanks >= 2 && *together >= 1, "-ranks must be 2 or more, and -together 1 or more")

	ctx, cancel := context.WithTimeout(t.Context(), *budget)
	defer cancel()
	if on == device.CUDA { // the driver compiles the kernels at their first use, which takes longer than a deadline
		warmUp := trial{Second: -1, Device: on, Ranks: 2, Hosts: 2, Fault: pause, Stage: closing}
		_, err := warmUp.run(ctx, *hangLimit)
		require.NoError(t, err)
	}
	sum, start := newSummary(), time.Now()
	var running errgroup.Group
	running.SetLimit(*together)
	for i := 0; i < count && ctx.Err() == nil; i++ {
		running.Go(func() error {
			return runCase(ctx, t, newTrial(*firstSeed+uint64(i), among, on, *mostRanks, *deadline), sum)
		})
	}
	require.NoError(t, running.Wait())
	t.Logf("on the %s device, in %v:\n%v", on, time.Since(start).Round(time.Second), sum)
	require.Equal(t, count, sum.cases, "cases that ended within the budget")
}

func fullOrShort(full, short int) int {
	if testing.Short() {
		return short
	}
	return full
}

func chosenFaults(t *testing.T) (among []fault) {
	all := slices.Concat(faults, namespaceFaults)
	if *only == "" && *withHosts {
		return all
	} else if *only == "" {
		return faults
	}
	for name := range strings.SplitSeq(*only, ",") {
		require.Contains(t, all, fault(name))
		among = append(among, fault(name))
	}
	return among
}

func runCase(ctx context.Context, t *testing.T, c trial, sum *summary) error {
	start := time.Now()
	o, err := c.run(ctx, *hangLimit)
	repeated := err == nil && c.overloaded(o) && !slices.ContainsFunc(c.check(o), func(what violation) bool {
		return what == hung || what == wrongBytes || what == leaked || what == crashed
	})
	if repeated {
		c.Deadline *= 4
		o, err = c.run(ctx, *hangLimit)
	}
	if ctx.Err() != nil {
		t.Logf("%v: given up after %v", &c, time.Since(start).Round(time.Millisecond))
		return nil //nolint:nilerr // TestCampaign notices that the case was not counted.
	} else if err != nil {
		return err
	}
	violations := c.check(o)
	if len(violations) > 0 {
		t.Errorf("%v: %q\n%v", &c, violations, o)
	} else if c.Device == device.CUDA { // ranks take turns there, so show progress
		t.Logf("%v: passed in %v", &c, time.Since(start).Round(time.Millisecond))
	}
	sum.add(&c, o, violations, repeated)
	return nil
}

// The peers of such a rank wait in vain: for a connection in Exchange, or for a descriptor in NewWindow.
func TestARankThatAcceptsNoConnectionIsNamed(t *testing.T) {
	testenv.FullRunOnly(t)
	accept := slices.IndexFunc(refusable, func(call systemCall) bool { return call.name == "accept4" })
	for from, hosts := range map[stage]int{exchanging: 3, allocating: 1} {
		t.Run(from.String(), func(t *testing.T) {
			t.Parallel()
			c := trial{Second: -1, Device: device.Host, Ranks: 3, Hosts: hosts, Deadline: *deadline, Fault: refuse, Pick: accept, Victim: 1, Stage: from}
			require.NoError(t, runCase(t.Context(), t, c, newSummary()))
		})
	}
}

func TestTheChecksNoticeSabotage(t *testing.T) {
	for sabotage, want := range map[fault]violation{corrupt: wrongBytes, leak: leaked, hang: hung, kill: wrongBlame} {
		t.Run(string(want), func(t *testing.T) {
			t.Parallel()
			c, limit := trial{Second: -1, Device: device.Host, Ranks: 3, Hosts: 1, Fault: sabotage, Stage: exchanging}, *hangLimit
			if sabotage == hang {
				limit = time.Second
			}
			o, err := c.run(t.Context(), limit)
			require.NoError(t, err)
			if sabotage == kill {
				c.Victim = 1
			}
			assert.Contains(t, c.check(o), want, o)
		})
	}
}

// A summary sums up the cases.
type summary struct {
	mu                      sync.Mutex
	cases, repeated, shrunk int
	failedJobs              int
	verified                int64
	faults                  map[fault]int
	stages                  map[string]int
	violations              map[violation]int
	kills, silences         []time.Duration // the time until the last survivor's call had failed; for silences, less the deadline
}

func newSummary() *summary {
	return &summary{
		faults: map[fault]int{}, stages: map[string]int{},
		violations: map[violation]int{hung: 0, wrongBytes: 0, leaked: 0, wrongBlame: 0},
	}
}

func (s *summary) add(c *trial, o *outcome, violations []violation, repeated bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cases++
	s.faults[c.Fault]++
	for _, what := range violations {
		s.violations[what]++
	}
	if repeated {
		s.repeated++
	}
	if len(o.shrinkers()) > 0 {
		s.shrunk++
	}
	var failedAt time.Time
	for rank := range o.ranks {
		if r := o.ranks[rank].report; r != nil {
			s.verified += r.Verified
			if !c.isVictim(rank) && r.FailedAt.After(failedAt) {
				failedAt = r.FailedAt
			}
		}
	}
	if o.injection == nil {
		return
	}
	s.stages[o.injection.Stage.String()]++
	if failedAt.IsZero() {
		return
	}
	s.failedJobs++
	switch took := failedAt.Sub(o.injection.At); {
	case (c.Fault == kill || c.Fault == killForked) && o.injection.Stage != meeting:
		s.kills = append(s.kills, took)
	case c.Fault == freeze, c.Fault == isolate, c.Fault == stall, c.Fault == loseHost:
		s.silences = append(s.silences, took-c.Deadline)
	}
}

func (s *summary) String() string {
	return fmt.Sprintf("%d cases: %s\nfaults: %s\ncame in: %s\n"+
		"%d jobs failed and %d were shrunk; %d MiB verified; %d cases repeated on a busy machine\n"+
		"from a kill until the last survivor's call had failed: %s\nfrom the deadline of a freeze or stall: %s",
		s.cases, counts(s.violations), counts(s.faults), counts(s.stages),
		s.failedJobs, s.shrunk, s.verified>>20, s.repeated, extent(s.kills), extent(s.silences))
}

func counts[K ~string](of map[K]int) string {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(of)) {
		parts = append(parts, fmt.Sprint(key, " ", of[key]))
	}
	return strings.Join(parts, ", ")
}

func extent(times []time.Duration) string {
	if len(times) == 0 {
		return "no case"
	}
	slices.Sort(times)
	at := func(percent int) time.Duration {
		return times[(len(times)-1)*percent/100].Round(100 * time.Microsecond)
	}
	return fmt.Sprintf("median %v, 99 of 100 within %v, worst %v, of %d", at(50), at(99), at(100), len(times))
}
