package device

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/errmsg"
)

// A Graph is captured work, with its arguments as they were then. It keeps the modules and buffers
// that its launches and copies name or point into, even if they are closed meanwhile. It cannot keep a
// transport's windows and teams, and is refused once one of those is freed.
type Graph struct {
	res *core.Resource
	holdingGraph
}

// A recording is what a graph's work needs.
type recording struct {
	held      core.Uses
	claims    []claim
	scopes    []*core.Scope
	lifetimes map[*core.Lifetime]struct{}
}

func (r *recording) add(d *Device, a *arguments) {
	for _, c := range a.claims {
		r.claims = append(r.claims, claim{thing: c.thing, ends: c.ends})
	}
	for _, scope := range a.scopes {
		if !slices.Contains(r.scopes, scope) {
			r.scopes = append(r.scopes, scope)
		}
	}
	r.follow(d, a.addresses...)
	for _, l := range a.lifetimes {
		r.lifetimes[l] = struct{}{}
	}
}

// follow keeps the buffers that hold the addresses, and notes the lifetimes of other memory that does.
func (r *recording) follow(d *Device, addresses ...Ptr) {
	for _, address := range addresses {
		if b := d.bufferAt(address); b != nil {
			_ = r.held.Acquire(b.res) // it fails only for a buffer that another goroutine has just freed
		}
		for _, l := range core.Of(d).LifetimesAt(uint64(address)) {
			r.lifetimes[l] = struct{}{}
		}
	}
}

// holdingGraph is a back end's graph with what it keeps.
type holdingGraph struct {
	graph driver.Graph
	recording
}

func (g holdingGraph) Close() error { return errors.Join(g.graph.Close(), g.held.Release()) }

// Capture calls queue, and returns the launches and copies that s was given meanwhile instead of
// running them. The stream cannot be waited for while it is captured.
func (s *Stream) Capture(queue func() error) (*Graph, error) {
	g, err := core.Create(core.Of(s.dev), "the graph", func(driver.Device) (g holdingGraph, err error) {
		err = s.res.Use(func() error {
			g, err = s.capture(queue)
			return err
		})
		return g, err
	})
	if err != nil {
		return nil, fmt.Errorf("capturing a graph: %w", err)
	}
	g.Driver.claims = merged(g.Driver.claims)
	return &Graph{res: g.Resource, holdingGraph: g.Driver}, nil
}

// Capturing reports whether the stream is being captured, by Capture or by its owner.
func (s *Stream) Capturing() (active bool, err error) {
	err = s.submit(nil, func() (err error) {
		if active = s.captured != nil; !active && (s.wrapped || s.exposed.Load()) {
			_, active, err = s.drv().Capturing()
		}
		return err
	})
	return active, err
}

func (s *Stream) capture(queue func() error) (g holdingGraph, err error) {
	g.lifetimes = map[*core.Lifetime]struct{}{}
	if err := s.beginCapture(&g.recording); err != nil {
		return g, err
	}
	err = errors.New("interrupted") // stands if queue panics
	defer func() {
		graph, endErr := s.endCapture()
		switch g.graph = graph; {
		case endErr != nil:
			err = errors.Join(err, endErr, g.held.Release())
		case err != nil:
			err = errors.Join(err, g.Close())
		}
	}()
	err = queue()
	return g, err
}

func (s *Stream) beginCapture(r *recording) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.captured != nil:
		return driver.ErrCapturing
	case s.syncs > 0:
		return errors.New("another goroutine is waiting for the stream")
	}
	if err := s.drv().BeginCapture(); err != nil {
		return err
	}
	s.captured = r
	return nil
}

func (s *Stream) endCapture() (driver.Graph, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.captured = nil
	return s.drv().EndCapture()
}

// Replay queues a graph's work. It cannot itself be captured.
func (s *Stream) Replay(g *Graph) error {
	if !g.res.SameDevice(s.res) {
		return errmsg.BadArgumentf("the graph belongs to another Device than the stream")
	}
	for l := range g.lifetimes {
		if err := l.Check(); err != nil {
			return errmsg.BadArgumentf("the graph cannot be replayed: %w", err)
		}
	}
	return s.submitClaiming(g.claims, []*core.Resource{g.res}, func() error {
		if s.captured != nil {
			return fmt.Errorf("replaying a graph: %w", driver.ErrCapturing)
		}
		if len(g.claims) > 0 && (s.wrapped || s.exposed.Load()) {
			if _, active, err := s.drv().Capturing(); err != nil || active {
				return fmt.Errorf("replaying a graph: %w", cmp.Or(err, driver.ErrCapturing))
			}
		}
		defer s.dev.watches().Mark(s, g.scopes...)
		return s.queueInOrder(g.claims, func() error {
			return s.queueChecked(s.dev.checkers(), "a graph", func() error { return s.drv().Replay(g.graph) })
		})
	})
}

// Close destroys the graph. Replays that are queued still run.
func (g *Graph) Close() error { return g.res.Close() }
