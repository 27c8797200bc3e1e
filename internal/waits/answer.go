package waits

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/usersocket"
)

const (
	socketPrefix = "@multipeer-waits-"

	// answerTimeout is how long a process or a rank gets to answer.
	answerTimeout = 3 * time.Second
	// relayTimeout bounds the asking of all other ranks, of which at most relaysAtOnce take a descriptor each.
	relayTimeout, relaysAtOnce = 20 * time.Second, 16
	maxQuestionBytes           = 16 << 20
)

// A Source is a rank of this process.
type Source struct {
	// Job is equal on all ranks of a transport, and on no others. It is empty while the rank sets one up.
	Job        string
	Rank, Size int
	// State returns the rank's waits and its failure. It is called from any goroutine, and must return at once.
	State func() ([]Wait, error)
	// Relay asks another rank of the job for its [Source.Describe]. It is needed if Job is set.
	Relay func(ctx context.Context, rank int) (Rank, error)
}

// Describe returns what the rank says of itself.
func (s *Source) Describe() Rank {
	waits, failure := s.State()
	slices.SortStableFunc(waits, longestFirst)
	r := Rank{Rank: s.Rank, Host: errmsg.Host(), PID: os.Getpid(), Waits: waits}
	if failure != nil {
		r.Failure = failure.Error()
	}
	return r
}

// A question asks for the process's own ranks, or if it names a job, for those ranks of it.
type question struct {
	Job   string `json:"job,omitempty"`
	Ranks []int  `json:"ranks,omitempty"`
}

// An answer is a list of entries.
type entry struct {
	Job  string `json:"job,omitempty"`
	Size int    `json:"size"`
	Rank Rank   `json:"rank"`
}

// process has this process's sources, and a server while there are any.
var process = struct {
	sync.Mutex
	sources map[*Source]struct{}
	server  *usersocket.Server
}{sources: map[*Source]struct{}{}}

// Offer answers for a rank until withdraw is called. A process that can open no socket runs on, and cannot be asked.
func Offer(s *Source) (withdraw func()) {
	process.Lock()
	defer process.Unlock()
	process.sources[s] = struct{}{}
	if process.server == nil {
		process.server, _ = usersocket.Listen(socketPrefix, os.Geteuid(), answer)
	}
	return func() {
		var idle *usersocket.Server
		process.Lock()
		if delete(process.sources, s); len(process.sources) == 0 {
			idle, process.server = process.server, nil
		}
		process.Unlock()
		if idle != nil {
			_ = idle.Close() // nothing was written that could be lost
		}
	}
}

// OfferSetUp is [Offer] for a rank that waits for others to start. The function says for what.
func OfferSetUp(rank, size int, what func() string) (withdraw func()) {
	began := time.Now()
	return Offer(&Source{Rank: rank, Size: size, State: func() ([]Wait, error) {
		return []Wait{{Peer: NoPeer, What: what(), Age: time.Since(began)}}, nil
	}})
}

// answer reports no errors, because the asker sees them.
func answer(ctx context.Context, conn *net.UnixConn) {
	var q question
	if json.NewDecoder(io.LimitReader(conn, maxQuestionBytes)).Decode(&q) != nil {
		return
	}
	process.Lock()
	sources := slices.Collect(maps.Keys(process.sources))
	process.Unlock()
	var entries []entry
	for _, s := range sources {
		if q.Job == "" {
			entries = append(entries, entry{s.Job, s.Size, s.Describe()})
		} else if q.Job == s.Job {
			entries = s.relay(ctx, q.Ranks)
			break
		}
	}
	_ = json.NewEncoder(conn).Encode(entries)
}

func (s *Source) relay(ctx context.Context, ranks []int) []entry {
	ctx, cancel := context.WithTimeout(ctx, relayTimeout)
	defer cancel()
	ranks = slices.DeleteFunc(ranks, func(rank int) bool { return rank < 0 || rank >= s.Size || rank == s.Rank })
	entries := make([]entry, len(ranks))
	var asking errgroup.Group
	asking.SetLimit(relaysAtOnce)
	for i, rank := range ranks {
		asking.Go(func() error {
			entries[i] = entry{s.Job, s.Size, s.relayOne(ctx, rank)}
			return nil
		})
	}
	_ = asking.Wait() // each entry has its own outcome
	return entries
}

func (s *Source) relayOne(ctx context.Context, rank int) Rank {
	if ctx.Err() != nil {
		return Rank{Rank: rank, Silent: "was not asked, because too many ranks before it were silent"}
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	r, err := s.Relay(ctx, rank)
	switch {
	case err == nil:
		return r
	case ctx.Err() != nil:
		return Rank{Rank: rank, Silent: "does not answer; it is stopped, or its host or network is down"}
	}
	return Rank{Rank: rank, Silent: "has closed or died, or cannot be reached"}
}
