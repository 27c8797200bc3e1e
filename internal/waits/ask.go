package waits

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/usersocket"
)

// A Survey is the answer to [Ask].
type Survey struct {
	Jobs   []*Job          `json:"jobs"`
	Silent []SilentProcess `json:"silent,omitempty"`
}

// A SilentProcess has a rank, and could not be asked.
type SilentProcess struct {
	PID int    `json:"pid"`
	Why string `json:"why"`
}

// Ask surveys each job that has a rank in one of the given processes or their descendants, or with none given, in any of the
// user's processes. Those ranks ask the job's other ranks, wherever they run.
func Ask(ctx context.Context, pids ...int) (*Survey, error) {
	sockets, err := findSockets(pids)
	if err != nil {
		return nil, err
	}
	answers, errs := make([][]entry, len(sockets)), make([]error, len(sockets))
	var asking sync.WaitGroup
	for i, s := range sockets {
		asking.Go(func() { answers[i], errs[i] = s.ask(ctx, question{}, answerTimeout) })
	}
	asking.Wait()

	survey := &Survey{Jobs: []*Job{}}
	jobs := map[string]*Job{}
	relays := map[string]socket{}
	for i, s := range sockets {
		if errs[i] != nil {
			survey.Silent = append(survey.Silent, SilentProcess{s.pid, errs[i].Error()})
		}
		for _, e := range answers[i] {
			key := cmp.Or(e.Job, fmt.Sprint(e.Size))
			if jobs[key] == nil {
				jobs[key] = &Job{Size: e.Size, SettingUp: e.Job == ""}
				survey.Jobs, relays[key] = append(survey.Jobs, jobs[key]), s
			}
			jobs[key].Ranks = append(jobs[key].Ranks, e.Rank)
		}
	}
	for key := range jobs {
		asking.Go(func() { jobs[key].complete(ctx, key, relays[key]) })
	}
	asking.Wait()
	return survey, context.Cause(ctx)
}

// complete adds the ranks of a transport that have not answered by themselves, and sorts all.
func (j *Job) complete(ctx context.Context, id string, relay socket) {
	known := map[int]bool{}
	for _, r := range j.Ranks {
		known[r.Rank] = true
	}
	var missing []int
	for rank := range j.Size {
		if !known[rank] && !j.SettingUp {
			missing = append(missing, rank)
		}
	}
	if len(missing) > 0 {
		entries, _ := relay.ask(ctx, question{id, missing}, relayTimeout+answerTimeout)
		for i, rank := range missing {
			if len(entries) == len(missing) {
				j.Ranks = append(j.Ranks, entries[i].Rank)
			} else {
				j.Ranks = append(j.Ranks, Rank{Rank: rank, Silent: fmt.Sprintf("could not be asked through process %d", relay.pid)})
			}
		}
	}
	slices.SortStableFunc(j.Ranks, func(a, b Rank) int { return a.Rank - b.Rank })
}

func (s socket) ask(ctx context.Context, q question, timeout time.Duration) (entries []entry, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := usersocket.Dial(ctx, s.name, os.Geteuid())
	if errors.Is(err, usersocket.ErrUnreachable) {
		return nil, fmt.Errorf("%w; if it is in a container, ask from within that", err)
	} else if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err = json.NewEncoder(conn).Encode(q); err == nil {
		err = json.NewDecoder(conn).Decode(&entries)
	}
	switch {
	case err == nil:
		return entries, nil
	case ctx.Err() != nil:
		return nil, errors.New("it does not answer; it may be stopped, by a signal or a debugger")
	}
	return nil, fmt.Errorf("it gave no answer: %w", err)
}
