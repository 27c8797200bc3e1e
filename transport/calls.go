package transport

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/multipeer/multipeer/device"
)

// A Call is an operation that the host can queue on a stream with [Team.Enqueue], or wait for with
// [Team.Do]. Each is the device call of the same name, so a kernel may be at its other end. Peers are
// in the team's numbers.
type Call interface {
	// prepare fails only for the call's arguments.
	prepare(*callContext) (queuing, error)
	// name is for errors, which callers read in C and Python too.
	name() string
}

// Put copies from this rank's part of Src to the peer's part of Dst. When it is done the source may be
// reused. The peer sees the data after a later [Signal] or message on the channel, [Flush] or [Barrier].
//
// To a mapped peer, 256 KiB or more go by the copy engine.
type Put struct {
	Peer, Channel        int
	Dst, Src             *Window
	DstOffset, SrcOffset int
	Bytes                int
}

// Get copies from the peer's part of Src to this rank's part of Dst, in the manner of [Put]. When it is
// done the data is there.
type Get Put

// Signal sets one of the peer's signals from this rank to Value, or adds Value to it. It follows the
// channel's earlier calls.
type Signal struct {
	Peer, Channel int
	Slot          int
	Value         uint64
	Add           bool
}

// Wait waits until a signal from the peer compares so with Value.
type Wait struct {
	Peer, Slot int
	Compare    Compare
	Value      uint64
}

// Compare says how a signal must compare with a value. Both are unsigned.
type Compare int

// The comparisons, of which the zero one is "greater or equal". C and C++ give them the same numbers.
const (
	GE Compare = iota
	LE
	GT
	LT
	EQ
	NE
)

// Consume waits until the peer has added Count more to a signal than has been consumed. The tally is in
// device memory, so unlike a [Wait] it waits anew each time that a graph is replayed.
type Consume struct {
	Peer, Slot int
	Count      uint64 // 0 means 1
}

// Send sends a message from any memory that kernels can read. It waits for the receiver only if the
// message is longer than [MultiPeerTransport.BufferedBytes], or earlier ones are still unread.
type Send struct {
	Peer, Channel int
	// Channels cuts the message over so many channels, from Channel on, with a block for each: 0 means 1.
	// Both ends must give the same.
	Channels int
	Buffer   device.Ptr
	Bytes    int
}

// Recv receives the channel's next message, which must have this length, in the manner of [Send].
type Recv Send

// SendRecv sends one message while it receives another, over equally many channels. A ring of these
// never deadlocks, whatever the lengths.
type SendRecv struct {
	Send Send
	Recv Recv
}

// Flush waits until the earlier puts are visible at all peers.
type Flush struct{}

// Barrier waits until every member has reached the barrier of this ID. All that they did before on
// their streams, their puts included, is then visible to each.
type Barrier struct{ ID int }

func (Put) name() string      { return "put" }
func (Get) name() string      { return "get" }
func (Signal) name() string   { return "signal" }
func (Wait) name() string     { return "wait" }
func (Consume) name() string  { return "consume" }
func (Send) name() string     { return "send" }
func (Recv) name() string     { return "recv" }
func (SendRecv) name() string { return "send-recv" }
func (Flush) name() string    { return "flush" }
func (Barrier) name() string  { return "barrier" }

func (p Put) prepare(c *callContext) (queuing, error) {
	if err := c.checkMove(p); err != nil {
		return nil, err
	}
	dst := p.Dst.PeerPtr(c.team.ToWorld(p.Peer))
	if dst == 0 || p.Bytes < copyEngineBytes {
		return c.launchMove(c.kernels.Put, p, dst != 0), nil
	}
	return func(s *device.Stream) error {
		// The stream starts nothing before the copy's writes are done, which orders later signals. But the
		// receiver of a message acquires only if it is told to, as a put in a kernel would have it told.
		if err := s.Copy(c.unfenced(p.Peer, p.Channel), c.one.Ptr(), c.one.Size()); err != nil {
			return err
		}
		return s.Copy(dst.Add(p.DstOffset), p.Src.Ptr().Add(p.SrcOffset), p.Bytes)
	}, nil
}

func (g Get) prepare(c *callContext) (queuing, error) {
	if err := c.checkMove(Put(g)); err != nil {
		return nil, err
	}
	src := g.Src.PeerPtr(c.team.ToWorld(g.Peer))
	if src == 0 || g.Bytes < copyEngineBytes {
		return c.launchMove(c.kernels.Get, Put(g), src != 0), nil
	}
	return func(s *device.Stream) error {
		return s.Copy(g.Dst.Ptr().Add(g.DstOffset), src.Add(g.SrcOffset), g.Bytes)
	}, nil
}

func (s Signal) prepare(c *callContext) (queuing, error) {
	if err := cmp.Or(c.checkSignal(s.Peer, s.Slot), c.checkChannels(s.Channel, 1)); err != nil {
		return nil, err
	}
	return c.launch(c.kernels.Signal, c.crew(1), path(s.Peer, s.Channel), uint32(s.Slot), s.Add, s.Value), nil
}

func (w Wait) prepare(c *callContext) (queuing, error) {
	if err := c.checkSignal(w.Peer, w.Slot); err != nil {
		return nil, err
	}
	if w.Compare < GE || w.Compare > NE {
		return nil, fmt.Errorf("there is no comparison %d", w.Compare)
	}
	return c.launch(c.kernels.Wait, c.crew(1), int32(w.Peer), uint32(w.Slot), int32(w.Compare), w.Value), nil
}

func (w Consume) prepare(c *callContext) (queuing, error) {
	if err := c.checkSignal(w.Peer, w.Slot); err != nil {
		return nil, err
	}
	return c.launch(c.kernels.Consume, c.crew(1), int32(w.Peer), uint32(w.Slot), max(w.Count, 1)), nil
}

func (s Send) blocks() int { return cmp.Or(s.Channels, 1) }

func (s Send) prepare(c *callContext) (queuing, error) { return c.launchMessage(c.kernels.Send, s) }

func (r Recv) prepare(c *callContext) (queuing, error) {
	return c.launchMessage(c.kernels.Recv, Send(r))
}

func (x SendRecv) prepare(c *callContext) (queuing, error) {
	out, in := x.Send, Send(x.Recv)
	switch err := cmp.Or(c.checkMessage(out), c.checkMessage(in)); {
	case err != nil:
		return nil, err
	case out.blocks() != in.blocks():
		return nil, fmt.Errorf("it sends on %d channels and receives on %d: give the same", out.blocks(), in.blocks())
	case overlap(out.Buffer, out.Bytes, in.Buffer, in.Bytes):
		return nil, errors.New("the two buffers overlap")
	}
	return c.launch(c.kernels.SendRecv, c.copiers(out.blocks(), max(out.Bytes, in.Bytes)),
		path(out.Peer, out.Channel), out.Buffer, out.Bytes, path(in.Peer, in.Channel), in.Buffer, in.Bytes), nil
}

func (Flush) prepare(c *callContext) (queuing, error) { //nolint:unparam // It is a Call.
	return c.launch(c.kernels.Flush, c.crew(c.team.transport.Size())), nil
}

func (b Barrier) prepare(c *callContext) (queuing, error) {
	if err := checkIndex("barrier", b.ID, c.team.transport.Barriers()); err != nil {
		return nil, err
	}
	for peer := range c.team.Size() {
		if err := c.checkPeer(peer); err != nil {
			return nil, err
		}
	}
	return c.launch(c.kernels.Barrier, c.crew(c.team.Size()), uint32(b.ID)), nil
}
