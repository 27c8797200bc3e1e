package campaign_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/multipeer/multipeer/device"
)

// A fault is what happens to a trial's victim.
type fault string

const (
	// These must do no harm.
	pause  fault = "pause"  // it is stopped for less than the deadline
	outage fault = "outage" // its connections drop all packets for less than the deadline
	reset  fault = "reset"  // one connection is reset
	busy   fault = "busy"   // its program is busy for longer than the limit of silence, as in a checkpoint

	// These must be blamed on it.
	kill   fault = "kill"
	freeze fault = "freeze" // it is stopped until the others have ended
	abort  fault = "abort"  // it calls Abort
	cancel fault = "cancel" // its context ends, as after Ctrl-C
	leave  fault = "leave"  // it closes in good order, with work left
	idle   fault = "idle"   // it stays alive, and makes no further call

	// The others must blame one of the victims, and go on without them.
	killForked   fault = "kill-forked"    // it has a child that keeps its descriptors
	killTwo      fault = "kill-two"       // a second victim dies at about the same time
	killInShrink fault = "kill-in-shrink" // a second victim dies in Shrink
	killInGrow   fault = "kill-in-grow"   // the victim, who may be the joiner, dies in Grow

	// These need network namespaces.
	blackout fault = "blackout"  // its host is cut off for up to 0.8 times the deadline, which must do no harm
	loseHost fault = "lose-host" // its host is cut off for good

	// These must be worked round, or blamed on it or on the other end of one of its connections.
	isolate fault = "isolate" // all its sockets drop all packets, but it can make new ones
	stall   fault = "stall"   // one connection drops all packets
	refuse  fault = "refuse"  // one system call fails from now on
)

// The faults that the campaign's own test uses, to see that it notices.
const (
	corrupt fault = "corrupt" // it sends a wrong byte
	leak    fault = "leak"    // it leaves a descriptor open
	hang    fault = "hang"    // it never ends
)

var faults = []fault{kill, freeze, reset, pause, refuse, stall, abort, outage, cancel, isolate, leave, busy, idle, killForked, killTwo, killInShrink, killInGrow}

var namespaceFaults = []fault{blackout, loseHost}

func (f fault) harmless() bool {
	return f == pause || f == outage || f == reset || f == busy || f == blackout
}
func (f fault) kills() bool {
	return f == kill || f == killForked || f == killTwo || f == killInShrink || f == killInGrow
}
func (f fault) needsNamespaces() bool { return slices.Contains(namespaceFaults, f) }
func (f fault) twoEnded() bool        { return f == stall || f == refuse || f == isolate }

// betweenCalls reports whether the fault is the program's own doing, and so cannot come within a call.
func (f fault) betweenCalls() bool {
	return f == leave || f == idle || f == busy || f == corrupt || f == leak || f == hang
}

// A stage is a part of a rank's run. Each round of traffic is one.
type stage int

const rounds = 4

const (
	meeting stage = iota
	discovering
	exchanging
	allocating
	firstRound
	lastRound = firstRound + rounds - 1
	growing   = lastRound + 1
	closing   = growing + 1
	closed    = closing + 1
)

func (s stage) String() string {
	if s >= firstRound && s <= lastRound {
		return "traffic"
	}
	return map[stage]string{
		meeting: "meeting", discovering: "New", exchanging: "Exchange", allocating: "windows", growing: "Grow", closing: "Close", closed: "after Close",
	}[s]
}

// A trial is one case of the campaign. All of it follows from the seed, but for the system's timing.
type trial struct {
	Seed         uint64
	Device       device.Kind
	Ranks, Hosts int
	Deadline     time.Duration // for the faults that only a deadline reveals

	Fault  fault
	Victim int
	Second int // another victim, or -1
	Stage  stage
	Delay  time.Duration // from the stage's start to the fault
	Length time.Duration // of a pause or an outage
	Pick   int           // chooses a connection or a system call
	Wakes  bool          // a frozen victim goes on at the end, and is not killed
	Shrink bool          // the survivors go on without the victim
}

// newTrial takes the faults in turn, and draws the rest at random.
func newTrial(seed uint64, among []fault, kind device.Kind, mostRanks int, deadline time.Duration) trial {
	random := rand.New(rand.NewPCG(seed, 0))
	c := trial{
		Seed: seed, Second: -1, Device: kind, Deadline: deadline, Fault: among[seed%uint64(len(among))],
		Ranks: 2 + random.IntN(mostRanks-1), Pick: random.IntN(1 << 20), Wakes: random.IntN(2) == 0,
		Delay: spread(random, 20*time.Microsecond, 20*time.Millisecond), Length: spread(random, time.Millisecond, 300*time.Millisecond),
	}
	if kind == device.CUDA {
		c.Delay *= 5 // ranks take turns on a GPU
	}
	c.Hosts, c.Victim = []int{1, 2, c.Ranks}[random.IntN(3)], random.IntN(c.Ranks)
	c.Shrink = (c.Fault == kill || c.Fault == killForked || c.Fault == freeze) && random.IntN(2) == 0

	first, last := meeting, closing
	switch c.Fault {
	case killTwo, killInShrink:
		c.Ranks = max(c.Ranks, 3)
		c.Second, c.Shrink = (c.Victim+1+random.IntN(c.Ranks-1))%c.Ranks, true
		first, last = exchanging, lastRound-1
	case killInGrow:
		c.Victim, first, last = random.IntN(c.Ranks+1), growing, growing
		c.Delay *= 5
	case blackout, loseHost:
		c.Hosts, c.Deadline, c.Shrink = max(c.Hosts, 2), 4*deadline, c.Fault == loseHost
		if c.Fault == loseHost {
			first, last = allocating, lastRound // set-up has a deadline of its own
		}
		c.Length = time.Duration(0.8 * random.Float64() * float64(c.Deadline))
	case abort, leave:
		first = exchanging // it needs a transport
	case busy, idle:
		first, last = allocating, lastRound // set-up has a deadline of its own
	case isolate:
		first = firstRound + 1 // no connection is made later
	case refuse:
		c.Pick, last = int(seed)/len(among), firstRound // each call in turn, while some are still to come
	}
	if c.Stage = first + stage(random.IntN(int(last-first)+1)); c.Stage == growing && c.Fault != killInGrow {
		c.Stage = closing
	}
	return c
}

func (c *trial) processes() int {
	if c.Fault == killInGrow {
		return c.Ranks + 1
	}
	return c.Ranks
}

// hostOf puts a joiner on the last host.
func (c *trial) hostOf(rank int) int { return min(rank, c.Ranks-1) * c.Hosts / c.Ranks }

func (c *trial) hostName(rank int) string { return fmt.Sprint("host", c.hostOf(rank)) }

// sharesHost reports whether the victim's host has another rank.
func (c *trial) sharesHost() bool {
	return c.Victim > 0 && c.isVictim(c.Victim-1) || c.Victim+1 < c.Ranks && c.isVictim(c.Victim+1)
}

func (c *trial) isVictim(rank int) bool {
	return rank == c.Victim || rank == c.Second || c.Fault == loseHost && c.hostOf(rank) == c.hostOf(c.Victim)
}

// spread draws evenly from the orders of magnitude.
func spread(random *rand.Rand, least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), random.Float64()))
}

// needsDeadline reports whether the ranks get Deadline as their Timeout. All others get one that outlasts
// the trial, so that whatever only a deadline would end is a hang.
func (c *trial) needsDeadline() bool {
	switch c.Fault {
	case freeze, isolate, busy, reset, stall, refuse, blackout, loseHost:
		return true
	case killInGrow:
		return c.Victim == c.Ranks
	case kill, killForked, cancel:
		return c.Stage == meeting // nobody can tell such a rank from one that has yet to start
	}
	return false
}

func (c *trial) String() string {
	what := string(c.Fault)
	if c.Fault == refuse {
		what += " " + refusable[c.Pick%len(refusable)].name
	}
	return fmt.Sprintf("seed %d: %s on rank %d of %d on %d host(s), %v into stage %d (%v)",
		c.Seed, what, c.Victim, c.Ranks, c.Hosts, c.Delay.Round(time.Microsecond), c.Stage, c.Stage)
}
