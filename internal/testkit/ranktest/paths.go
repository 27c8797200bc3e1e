package ranktest

import (
	"cmp"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/multipeer/multipeer/topology"
)

// Paths say how the ranks of a job reach each other.
type Paths string

// The kinds of paths.
const (
	Mapped    Paths = "mapped"  // the ranks are on this host, as far as their Config leaves them there
	Networked Paths = "network" // each is on a host of its own
	Mixed     Paths = "mixed"   // the first half, rounded up, is on one host and the rest on another
)

// networkVariable names the network between pretended hosts: tcp by default, verbs or ibgda. While it
// is set, [Everywhere] runs only the variants that use the network: all of them, or with -short one.
const networkVariable = "RANKTEST_NETWORK"

// Network returns the transport between the pretended hosts of a job.
func Network() topology.Transport {
	return cmp.Or(topology.Transport(os.Getenv(networkVariable)), topology.TCP)
}

func defaultTimeout() time.Duration {
	if os.Getenv(networkVariable) != "" {
		return 3 * time.Minute
	}
	return time.Minute
}

// variants returns the paths that [Everywhere] tries.
func (j *Job) variants() []Paths {
	asked := os.Getenv(networkVariable) != ""
	switch {
	case j.Paths != "" && (j.Paths != Mapped || !asked):
		return []Paths{j.Paths}
	case asked && (j.Paths == Mapped || j.Ranks < 2):
		return nil
	case asked && j.Ranks == 2:
		return []Paths{Networked}
	case asked && !testing.Short():
		return []Paths{Networked, Mixed}
	case asked:
		return []Paths{Mixed}
	case j.Ranks < 2:
		return []Paths{Mapped}
	case j.Ranks == 2:
		return []Paths{Mapped, Networked}
	}
	return []Paths{Mapped, Mixed}
}

// host returns the number of a rank's pretended host.
func (j *Job) host(rank int) int {
	switch j.Paths {
	case Networked:
		return rank
	case Mixed:
		return rank / ((j.Ranks + 1) / 2)
	}
	return 0
}

// Remote reports whether the job's Paths put a peer on another host than this rank.
func (r *Rank) Remote(peer int) bool { return r.Job.host(peer) != r.Job.host(r.Rank) }

// place fills in the settings that the job's Paths ask for, where the test has left them open.
func (r *Rank) place(s *topology.Settings) {
	if r.Job.Paths == Mapped {
		return
	}
	s.HostID = cmp.Or(s.HostID, fmt.Sprint("host", r.Job.host(r.Rank)))
	if len(s.Networks) == 0 {
		s.Networks = []topology.Transport{Network()}
	}
}
