package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport/internal/calls"
)

// MaxChoices is the most calls that one [Team.Select] can have.
const MaxChoices = 1 << 16

const (
	// Select looks again at once until it has waited for eagerSelect. From then on it sleeps for a sixteenth of the
	// time so far, up to longestSelectSleep.
	eagerSelect, longestSelectSleep = time.Millisecond, 4 * time.Millisecond
	// lookGrace is how long a look may outlast the context, on a device that has no room for its kernel.
	lookGrace = time.Second
)

// An Incoming is a call that waits for a peer, and can be given up until the peer has acted: a [Wait], a [Consume]
// or a [Recv].
type Incoming interface {
	Call
	// probe returns the test of whether the call would wait, and the resource that the call uses or -1.
	probe(*teamCaller) (test calls.Probe, resource int)
}

func (w Wait) probe(*teamCaller) (calls.Probe, int) {
	return calls.Probe{Kind: calls.ProbeWait, Peer: int32(w.Peer), Index: uint32(w.Slot), Compare: int32(w.Compare), Value: w.Value}, -1
}

func (w Consume) probe(c *teamCaller) (calls.Probe, int) {
	return calls.Probe{Kind: calls.ProbeConsume, Peer: int32(w.Peer), Index: uint32(w.Slot), Value: max(w.Count, 1)},
		c.resource(c.team.ToWorld(w.Peer), consumedSignal, w.Slot)
}

func (r Recv) probe(c *teamCaller) (calls.Probe, int) {
	return calls.Probe{Kind: calls.ProbeRecv, Peer: int32(r.Peer), Index: uint32(r.Channel)},
		c.resource(c.team.ToWorld(r.Peer), incomingChannel, r.Channel)
}

// Select waits until one of the calls need not wait for its peer: the signal has come, or the message has begun. It
// makes that call alone, and returns its index. Of several that are ready it picks one at random.
//
// If ctx ends first, nothing has been consumed, the transport still works, and the error matches [ErrPending]. Select
// looks once even if ctx has ended already, so such a context makes it a poll. It has no other deadline, and no
// kernel waits meanwhile.
//
// With a nil stream, the chosen call is done when Select returns, however long its message takes. Otherwise it has
// been queued on the stream. Calls that were queued earlier on the same channel or signal are served first.
func (tm *Team) Select(ctx context.Context, stream *device.Stream, choices ...Incoming) (int, error) {
	c := tm.caller()
	if len(choices) == 0 || len(choices) > MaxChoices {
		return -1, errmsg.BadArgumentf("rank %d: cannot select among %d calls: give 1 to %d", c.job.Rank, len(choices), MaxChoices)
	}
	own, err := c.streams.get(c.job.Device)
	if err != nil {
		return -1, cmp.Or(c.health.Acknowledge(), err)
	}
	defer c.streams.put(own)
	s := &selection{caller: c, team: tm, choices: choices, own: own, stream: cmp.Or(stream, own)}
	chosen, err := s.run(ctx)
	if err = cmp.Or(c.health.Acknowledge(), err); err != nil {
		return -1, err
	}
	return chosen, nil
}

// A selection is one call of Select. It looks with a short kernel, and then makes an ordinary call.
type selection struct {
	*caller
	team        *Team
	choices     []Incoming
	own, stream *device.Stream // for the looks, and for the chosen call

	probes    []calls.Probe
	resources []int
	marks     []device.Mark // where each resource's calls stood at the last look
}

func (s *selection) run(ctx context.Context) (int, error) {
	if err := s.check(); err != nil {
		return -1, err
	}
	defer s.blocking.Begin(s.describe).End()
	for start := time.Now(); ; {
		chosen, err := s.look(ctx)
		if chosen >= 0 {
			if err = s.take(ctx, chosen); errors.Is(err, device.ErrOvertaken) {
				continue // another goroutine has taken that work, and there may be more
			}
		}
		if chosen >= 0 || err != nil {
			return chosen, err
		}
		if waited := time.Since(start); waited > eagerSelect {
			select {
			case <-ctx.Done():
			case <-time.After(min(waited/16, longestSelectSleep)):
			}
		}
		if ctx.Err() != nil {
			return -1, gaveUp(ctx)
		}
	}
}

// describe returns a wait for each choice, since no kernel reports one.
func (s *selection) describe() (list []waits.Wait) {
	for i := range s.probes {
		probe := &s.probes[i] // a look changes its other fields
		peer, thing := s.team.ToWorld(int(probe.Peer)), "signal"
		if probe.Kind == calls.ProbeRecv {
			thing = "a message on channel"
		}
		what := fmt.Sprintf("Select is waiting for %s %d from rank %d, as its choice %d", thing, probe.Index, peer, i)
		list = append(list, waits.Wait{Peer: peer, What: what})
	}
	return list
}

// check refuses bad calls now, and not when their work comes.
func (s *selection) check() error {
	list := make([]Call, len(s.choices))
	for i, choice := range s.choices {
		list[i] = choice
	}
	s.queuing.RLock()
	defer s.queuing.RUnlock()
	c, _, err := s.prepare(s.team, s.stream, list, unwatched)
	if err != nil {
		return err
	}
	if c.capturing() {
		return errmsg.BadArgumentf("rank %d: a select cannot be captured in a graph, because the host makes its choice", s.job.Rank)
	}
	for _, choice := range s.choices {
		probe, resource := choice.probe(c)
		s.probes, s.resources = append(s.probes, probe), append(s.resources, resource)
	}
	s.marks = make([]device.Mark, len(s.choices))
	return nil
}

// look returns a choice that is ready, or -1.
func (s *selection) look(ctx context.Context) (int, error) {
	l := &lookCall{selection: s, found: make([]calls.Probe, len(s.probes))}
	done, err := s.enqueue(s.team, s.own, []Call{l}, started)
	if err != nil {
		return -1, err
	}
	err = done.Wait(ctx)
	if errors.Is(err, ErrPending) {
		grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookGrace)
		defer cancel()
		if err = done.Wait(grace); errors.Is(err, ErrPending) {
			err = gaveUp(ctx) // the look changes nothing, so it may run whenever it likes
		}
	}
	if err != nil {
		return -1, err
	}
	chosen, ready := -1, 0
	for i := range l.found {
		if l.found[i].Ready != 0 {
			if ready++; rand.IntN(ready) == 0 {
				chosen = i
			}
		}
	}
	return chosen, nil
}

// take makes a call that the last look has found ready, unless another has been queued on its resource since.
func (s *selection) take(ctx context.Context, chosen int) error {
	if s.resources[chosen] < 0 {
		return nil // The look was the Wait. Its signal may have changed again by now.
	}
	call := []Call{nextInLine{s.choices[chosen], s.marks[chosen]}}
	if s.stream == s.own {
		return s.do(context.WithoutCancel(ctx), s.team, call)
	}
	_, err := s.enqueue(s.team, s.stream, call, unwatched)
	return err
}

// A lookCall tests a selection's probes, and has their results once it is complete.
type lookCall struct {
	*selection
	found []calls.Probe
}

func (*lookCall) name() string { return "select" }

func (l *lookCall) prepare(c *teamCaller) (launchFunc, error) {
	for i, resource := range l.resources {
		if resource >= 0 {
			l.marks[i] = c.order.Mark(resource)
			l.probes[i].Thing, l.probes[i].Ended = l.marks[i].Word, l.marks[i].Count
		}
	}
	return func(s *device.Stream) error {
		at, err := c.upload(layout.Bytes(l.probes...))
		if err != nil {
			return err
		}
		c.conclude = func() error { return c.job.Device.Read(layout.Bytes(l.found...), at) }
		return c.launch(c.kernels.Probe, c.oneBlock(len(l.probes)), at, uint32(len(l.probes)))(s)
	}, nil
}

// A nextInLine is a call that is queued only if none has been on its resource since the mark.
type nextInLine struct {
	Call
	mark device.Mark
}

func (n nextInLine) prepare(c *teamCaller) (launchFunc, error) {
	c.after = &n.mark
	return n.Call.prepare(c)
}
