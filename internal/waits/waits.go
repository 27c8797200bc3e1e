// Package waits lets a user ask a running job what its ranks wait for.
//
// While a process has a rank, it answers on one [usersocket], from what the host already knows. It calls neither the
// program nor the GPU's driver, since either may be stuck.
package waits

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"
)

// NoPeer is the peer of a wait that is not for a certain rank.
const NoPeer = -1

// A Wait is a host call or a kernel that waits.
type Wait struct {
	Peer int           `json:"peer"`
	What string        `json:"what"`
	Age  time.Duration `json:"age_ns"`
}

func (w Wait) String() string {
	return fmt.Sprintf("for %v, %s", w.Age.Round(time.Millisecond), w.What)
}

// A Rank is what one rank says of itself.
type Rank struct {
	Rank    int    `json:"rank"`
	Host    string `json:"host,omitempty"`
	PID     int    `json:"pid,omitempty"`
	Failure string `json:"failure,omitempty"` // of its transport
	Waits   []Wait `json:"waits,omitempty"`   // the longest first
	Silent  string `json:"silent,omitempty"`  // why it could not be asked
}

// A Job is the ranks of one transport, or those on this host that are still setting one up.
type Job struct {
	Size      int    `json:"size"`
	SettingUp bool   `json:"setting_up,omitempty"`
	Ranks     []Rank `json:"ranks"` // ascending
}

// Laggards returns the ranks that others wait for, and that wait for no other rank themselves.
func (j *Job) Laggards() (ranks []int) {
	awaited := map[int]bool{}
	for _, r := range j.Ranks {
		for _, w := range r.Waits {
			awaited[w.Peer] = true
		}
	}
	for _, r := range j.Ranks {
		if awaited[r.Rank] && !slices.ContainsFunc(r.Waits, func(w Wait) bool { return w.Peer != NoPeer }) {
			ranks = append(ranks, r.Rank)
		}
	}
	return ranks
}

// Calls are a rank's host calls that may be waiting. The zero value has none.
type Calls struct {
	mu      sync.Mutex
	running []*Call
}

// A Call is one of [Calls].
type Call struct {
	calls    *Calls
	began    time.Time
	describe func() []Wait
}

// Begin notes a call until its End. The function says what the call waits for at the moment, leaving out the ages. It is
// called only when somebody asks, from another goroutine, and must return at once.
func (c *Calls) Begin(describe func() []Wait) *Call {
	call := &Call{c, time.Now(), describe}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running = append(c.running, call)
	return call
}

// Saying returns the description of a call that always waits for the same, and not for a certain rank.
func Saying(what string) func() []Wait {
	return func() []Wait { return []Wait{{Peer: NoPeer, What: what}} }
}

// End says that the call has returned. Its description is not asked for afterwards.
func (call *Call) End() {
	c := call.calls
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.Index(c.running, call)
	c.running = slices.Delete(c.running, i, i+1)
}

// List returns the waits of the running calls.
func (c *Calls) List() (waits []Wait) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, call := range c.running {
		for _, w := range call.describe() {
			w.Age = time.Since(call.began)
			waits = append(waits, w)
		}
	}
	return waits
}

func longestFirst(a, b Wait) int { return cmp.Compare(b.Age, a.Age) }
