package control

// This file carries frames between two ranks once and in order, over one connection after another. Each end keeps the frames
// that the other has not acknowledged, and sends them all again on a new connection. See repair.go for how that is made.

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/wire"
)

// A session's frame starts with one of these, its own number, and that of the last frame received. Numbers start at 1.
const (
	frameData = iota
	frameBye  // the sender has closed; its last numbered frame
	frameAck  // has no number
	frameOver // the answer to a bye; has no number

	headerLen = 1 + 8 + 8
)

const (
	// An acknowledgement waits for a frame in the other direction, for the next tick, or until this many bytes are due.
	ackBytes = 64 << 10
	// frameCost is what a kept frame counts for beyond its payload.
	frameCost = 64
)

type keptFrame struct {
	kind    byte
	payload []byte
}

// A session is a [FrameConn] that outlives its connections. Its methods may be called from any goroutine.
type session struct {
	route   *route
	timeout time.Duration
	life    context.Context // ends with the session
	stop    context.CancelFunc
	news    chan struct{} // wakes the goroutine that repairs: doubted has changed

	mu         sync.Mutex
	changed    sync.Cond
	raw        *wire.Conn // nil while it is broken
	remote     netip.Addr // of the last connection
	generation int        // the same; the dialing end numbers its tries
	doubted    bool       // the connection is broken, or seems stalled
	quietTicks int        // in a row, with frames kept and nothing heard
	stalls     int        // since anything was heard

	kept           []keptFrame
	acked, written uint64 // frames before kept, and frames that raw has taken
	inbox          [][]byte
	received       uint64
	owed           int // bytes received and not acknowledged
	ackNow         bool

	deadline           *time.Timer
	closed, peerClosed bool
	delivered          bool  // the other end has answered the bye
	err                error // why it has ended
}

// newSession returns a session with no connection. Its goroutines are counted by its mesh, and end after it does.
func newSession(r *route) *session {
	s := &session{route: r, timeout: r.mesh.timeout, news: make(chan struct{}, 1)}
	s.changed.L = &s.mu
	s.life, s.stop = context.WithCancel(context.Background())
	r.mesh.sessions.running.Go(s.maintain)
	return s
}

// attach makes raw the session's connection, unless a later one is.
func (s *session) attach(raw *wire.Conn, generation int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil || generation <= s.generation {
		raw.Close()
		return
	}
	if s.raw != nil {
		s.raw.Drop()
	}
	s.raw, s.remote, s.generation, s.written, s.quietTicks = raw, raw.RemoteAddr().Addr(), generation, s.acked, 0
	s.ackNow = s.received > 0 // the last acknowledgement may be lost
	s.setDoubted(false)
	s.changed.Broadcast()
	s.route.mesh.sessions.running.Go(func() { s.read(raw) })
	s.route.mesh.sessions.running.Go(func() { s.write(raw) })
}

// Send returns when the operating system has taken the frame, or at once while the connection is broken. The payload must not
// be changed afterwards. That the other end has closed or died is left for Receive to report.
func (s *session) Send(payload []byte) error {
	if len(payload) > wire.MaxFrame-headerLen {
		return fmt.Errorf("a frame of %d bytes is over the limit of %d", len(payload), wire.MaxFrame-headerLen)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil && !s.closed {
		for number := s.keep(frameData, payload); s.raw != nil && s.written < number && !s.closed; {
			s.changed.Wait()
		}
	}
	if s.closed {
		return net.ErrClosed
	} else if isGone(s.err) {
		return nil
	}
	return s.err
}

// keep queues a frame, and returns its number. The caller holds mu.
func (s *session) keep(kind byte, payload []byte) uint64 {
	s.kept = append(s.kept, keptFrame{kind, payload})
	s.changed.Broadcast()
	return s.acked + uint64(len(s.kept))
}

// Receive returns the next frame. After the last of an end that has closed or died, it returns [io.EOF].
func (s *session) Receive() ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.inbox) == 0 && s.err == nil && !s.closed {
		s.changed.Wait()
	}
	switch {
	case s.closed:
		return nil, net.ErrClosed
	case len(s.inbox) == 0:
		return nil, s.err
	}
	payload := s.inbox[0]
	s.inbox[0], s.inbox = nil, s.inbox[1:]
	return payload, nil
}

// acknowledge tells the other end at once what has been received, if it does not know.
func (s *session) acknowledge() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.owed > 0 {
		s.ackNow = true
		s.changed.Broadcast()
	}
}

// Close makes pending calls return. The session goes on in the background until what was sent is delivered.
func (s *session) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.closed = true
		s.keep(frameBye, nil)
	}
}

// endAfter replaces the time after which the session ends, closed or not. Zero means never.
func (s *session) endAfter(limit time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.deadline != nil {
		s.deadline.Stop()
	}
	if limit != 0 && s.err == nil {
		s.deadline = time.AfterFunc(limit, func() { s.end(os.ErrDeadlineExceeded) })
	}
}

// isCutOff reports whether a frame that matters may have yet to reach the other end's host.
func (s *session) isCutOff(matters func(payload []byte) bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.kept, func(f keptFrame) bool { return matters(f.payload) }) &&
		(s.raw == nil || s.written < s.acked+uint64(len(s.kept)) || s.raw.Unreceived())
}

// end ends the session at once, and tells the other end nothing.
func (s *session) end(why error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endLocked(why)
}

func (s *session) endLocked(why error) {
	if s.err != nil {
		return
	}
	switch {
	case s.raw == nil:
	case s.peerClosed:
		s.raw.SetDeadline(time.Now().Add(disconnectLimit)) // the writer answers, and closes it
	case s.delivered:
		s.raw.Drop()
	default:
		s.raw.Close()
	}
	if s.deadline != nil {
		s.deadline.Stop()
	}
	s.err, s.raw, s.kept = why, nil, nil
	s.stop()
	s.changed.Broadcast()
}

func appendHeader(out []byte, kind byte, number, received uint64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(append(out, kind), number), received)
}

func (s *session) write(raw *wire.Conn) {
	defer raw.Close()
	s.mu.Lock()
	for s.raw == raw {
		next, number := keptFrame{kind: frameAck}, uint64(0)
		if i := s.written - s.acked; i < uint64(len(s.kept)) {
			next, number = s.kept[i], s.written+1
		} else if !s.ackNow {
			s.changed.Wait()
			continue
		}
		received := s.received
		s.owed, s.ackNow = 0, false
		s.mu.Unlock()
		frame := appendHeader(make([]byte, 0, headerLen+len(next.payload)), next.kind, number, received)
		_ = raw.Send(append(frame, next.payload...)) // the reader reports a broken connection, after it has read the last frames
		s.mu.Lock()
		if s.raw == raw && number > s.written {
			s.written = number
			s.changed.Broadcast()
		}
	}
	answers := s.peerClosed
	s.mu.Unlock()
	if answers {
		_ = raw.Send(appendHeader(nil, frameOver, 0, 0)) // or the other end finds the session gone
	}
}

func (s *session) read(raw *wire.Conn) {
	for current := true; current; {
		frame, err := raw.Receive()
		s.mu.Lock()
		switch {
		case s.raw != raw:
		case err == nil:
			if err := s.take(frame); err != nil {
				s.endLocked(err)
			}
		default:
			raw.Drop()
			s.raw = nil
			s.setDoubted(true)
			s.changed.Broadcast()
		}
		current = s.raw == raw
		s.mu.Unlock()
	}
}

// take acts on a frame, and returns an error if that ends the session. The caller holds mu.
func (s *session) take(frame []byte) error {
	if len(frame) < headerLen {
		return errMalformed
	}
	kind, number, acked := frame[0], binary.BigEndian.Uint64(frame[1:]), binary.BigEndian.Uint64(frame[9:])
	if kind > frameOver || number > s.received+1 || acked > s.acked+uint64(len(s.kept)) {
		return errMalformed
	}
	s.quietTicks, s.stalls = 0, 0
	s.setDoubted(false)
	defer s.changed.Broadcast()
	if acked > s.acked {
		clear(s.kept[:acked-s.acked])
		s.kept, s.acked, s.written = s.kept[acked-s.acked:], acked, max(s.written, acked)
	}
	switch {
	case kind == frameOver:
		s.delivered = true
		return io.EOF
	case number <= s.received: // it has no number, or came on an earlier connection too
	case kind == frameBye:
		s.peerClosed = true
		return io.EOF
	default:
		s.inbox, s.received = append(s.inbox, frame[headerLen:]), number
		s.owed += len(frame) + frameCost
		s.ackNow = s.ackNow || s.owed >= ackBytes
	}
	return nil
}
