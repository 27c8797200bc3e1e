package control

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"
)

// A link is the connection to one neighbour. The mesh's mu guards the fields after conn.
type link struct {
	peer introduction
	conn *session

	inbox         []batch
	outbox        [][]byte
	flushed       chan struct{} // non-nil while a goroutine writes the outbox; closed when it is done
	silence       time.Duration
	livenessRound int // the round of the liveness check that the neighbour has reached
	gone          bool
	left          bool // the neighbour has closed in good order
}

// addLink makes a session the link to a neighbour, and tells it the news that it has missed. The caller holds mu, and has
// seen that the mesh is open.
func (m *Mesh) addLink(peer introduction, conn *session) {
	l := &link{peer: peer, conn: conn}
	m.links[peer.Rank] = l
	if m.fault != nil {
		m.send(l, encodeNotice(notice{Fault: m.fault}))
	}
	if m.livenessRound > 0 {
		m.send(l, encodeNotice(notice{LivenessRound: m.livenessRound}))
	}
	m.running.Go(func() { m.read(l) })
	m.wake()
}

// send queues a message, so that a neighbour that does not read blocks nobody. The caller holds mu.
func (m *Mesh) send(l *link, message []byte) {
	if l.gone {
		return
	}
	l.outbox = append(l.outbox, message)
	if l.flushed == nil {
		l.flushed = make(chan struct{})
		m.running.Go(func() { m.write(l) })
	}
}

func (m *Mesh) write(l *link) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for len(l.outbox) > 0 {
		messages := l.outbox
		l.outbox = nil
		m.mu.Unlock()
		for _, message := range messages {
			// The reader reports a broken link, after it has read the neighbour's last messages.
			_ = l.conn.Send(message)
		}
		m.mu.Lock()
	}
	close(l.flushed)
	l.flushed = nil
}

func (m *Mesh) read(l *link) {
	var err error
	for closing := false; !closing && err == nil; {
		var frame []byte
		if frame, err = l.conn.Receive(); err == nil {
			closing, err = m.handle(l, frame)
		}
	}
	m.mu.Lock()
	l.gone, l.left = true, err == nil
	m.advanceLivenessCheck()
	joining := m.completed == 0
	m.mu.Unlock()
	if err != nil && joining {
		m.adoptParentFault() // the neighbour may have left because of a fault there
	}
	switch {
	case err == nil:
	case errors.Is(err, errUnreachable):
		m.loseToSilence(l)
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, syscall.ECONNRESET):
		m.fail(l.blame(fmt.Sprintf("lost: it died or exited without closing, or its connection to rank %d was cut", m.rank)))
	default:
		m.fail(l.blame(fmt.Sprintf("lost: its connection to rank %d failed: %v", m.rank, err)))
	}
	l.conn.Close()
}

func (l *link) blame(reason string) *Fault {
	return &Fault{Rank: l.peer.Rank, Host: l.peer.Host, Reason: reason}
}

// handle acts on one frame, and reports whether it was the neighbour's last.
func (m *Mesh) handle(l *link, frame []byte) (closing bool, err error) {
	m.mu.Lock()
	l.silence = 0
	m.mu.Unlock()
	if len(frame) == 0 {
		return false, errMalformed
	}
	switch frame[0] {
	case kindHeartbeat:
		return false, nil
	case kindBatch:
		b, err := decodeBatch(frame[1:], m.size)
		if err != nil {
			return false, err
		}
		m.mu.Lock()
		l.inbox = append(l.inbox, b)
		m.mu.Unlock()
		m.wake()
		if m.plane.Load() == nil {
			l.conn.acknowledge() // see mustArrive
		}
		return false, nil
	case kindNotice:
		var n notice
		if json.Unmarshal(frame[1:], &n) != nil {
			return false, errMalformed
		}
		m.handleNotice(l, n)
		return n.Closing, nil
	}
	return false, errMalformed
}

func (m *Mesh) handleNotice(l *link, n notice) {
	switch {
	case n.Fault != nil:
		m.Hurry()
		m.fail(n.Fault)
	case n.Departure != nil:
		m.depart(n.Departure)
	case n.Probe != nil:
		m.followProbe(*n.Probe)
	case n.LivenessRound > 0:
		m.mu.Lock()
		defer m.mu.Unlock()
		l.livenessRound = n.LivenessRound
		m.joinLivenessCheck()
	}
}

// sendHeartbeats also counts each neighbour's silence. It counts ticks and does not read the clock, so a job that is
// suspended and resumed as a whole finds nobody lost.
func (m *Mesh) sendHeartbeats(interval time.Duration) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-m.closing:
			return
		}
		m.mu.Lock()
		for _, l := range m.links {
			if l.flushed == nil {
				m.send(l, []byte{kindHeartbeat})
			}
			if l.silence += interval; l.silence > m.timeout && l.silence-interval <= m.timeout && !l.gone && !m.closed {
				m.running.Go(func() { m.loseToSilence(l) }) // which takes a moment, and the heartbeats must go on
			}
		}
		m.mu.Unlock()
	}
}

func (m *Mesh) loseToSilence(l *link) {
	f := l.blame(fmt.Sprintf("lost: silent for %v (MULTIPEER_TIMEOUT) towards rank %d; %s", m.timeout, m.rank, causesOfSilence))
	f.silent = true
	m.fail(f)
	l.conn.end(f)
}
