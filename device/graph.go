package device

import (
	"errors"
	"fmt"

	"github.com/multipeer/multipeer/internal/badarg"
	"github.com/multipeer/multipeer/internal/driver"
)

// A Graph is captured work, with its arguments as they were then. It keeps the modules and buffers
// that its launches name, even if they are closed meanwhile.
type Graph struct {
	res *resource
	drv driver.Graph
}

// holdingGraph is a back end's graph with what it keeps.
type holdingGraph struct {
	graph driver.Graph
	held  uses
}

func (g holdingGraph) Close() error { return errors.Join(g.graph.Close(), g.held.release()) }

// Capture calls queue, and returns the launches and copies that s was given meanwhile instead of
// running them. The stream cannot be waited for while it is captured.
func (s *Stream) Capture(queue func() error) (*Graph, error) {
	g, res, err := create(s.dev, "the graph", func() (g holdingGraph, err error) {
		err = s.res.Use(func() error {
			g, err = s.capture(queue)
			return err
		})
		return g, err
	})
	if err != nil {
		return nil, fmt.Errorf("capturing a graph: %w", err)
	}
	return &Graph{res: res, drv: g.graph}, nil
}

func (s *Stream) capture(queue func() error) (g holdingGraph, err error) {
	if err := s.beginCapture(&g.held); err != nil {
		return g, err
	}
	err = errors.New("interrupted") // stands if queue panics
	defer func() {
		graph, endErr := s.endCapture()
		switch g.graph = graph; {
		case endErr != nil:
			err = errors.Join(err, endErr, g.held.release())
		case err != nil:
			err = errors.Join(err, g.Close())
		}
	}()
	err = queue()
	return g, err
}

func (s *Stream) beginCapture(held *uses) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.captured != nil:
		return driver.ErrCapturing
	case s.syncs > 0:
		return errors.New("another goroutine is waiting for the stream")
	}
	if err := s.drv.BeginCapture(); err != nil {
		return err
	}
	s.captured = held
	return nil
}

func (s *Stream) endCapture() (driver.Graph, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.captured = nil
	return s.drv.EndCapture()
}

// Replay queues a graph's work. It cannot itself be captured.
func (s *Stream) Replay(g *Graph) error {
	if g.res.parent != s.res.parent {
		return badarg.Errorf("the graph belongs to another Device than the stream")
	}
	return s.submit([]*resource{g.res}, func() error {
		if s.captured != nil {
			return fmt.Errorf("replaying a graph: %w", driver.ErrCapturing)
		}
		return s.drv.Replay(g.drv)
	})
}

// Close destroys the graph. Replays that are queued still run.
func (g *Graph) Close() error { return g.res.Close() }
