package socket

import (
	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/internal/queue"
)

// A piece is one message on its way out.
type piece struct {
	header
	source span                  // of the body, or else
	data   [queue.MaxInline]byte // the body itself
	slot   lease                 // that gets a source on the GPU

	fetched flow.Ticket // the body is in the slot
	done    flow.Ticket // the body may be reused, or the answer has come

	last    bool // of a kernel's request
	receipt receipt
}

func (p *piece) body() []byte {
	switch {
	case p.source.onGPU():
		return p.slot.bytes
	case p.source.region != nil:
		return p.source.bytes()
	}
	return p.data[:p.bodyBytes()] // short enough for Send to copy, so the piece may move
}

// An outLane is a pipeline whose pieces are fetched, sent and retired, each in order.
type outLane struct {
	fifo[piece]
	fetching, sending int // the next piece for that step
	held              int // slots
}

func (l *outLane) add(h header) *piece {
	p := l.push()
	p.header = h
	return p
}

func (l *outLane) uses(r *region) bool {
	for p := range l.all() {
		if p.source.region == r {
			return true
		}
	}
	return false
}

// advance moves a lane on by any number of short pieces, but by one long piece at most, so that the queues
// take turns at the flows.
func (s *session) advance(q *pair, l *outLane) bool {
	if l.len() == 0 {
		return false
	}
	before := l.fetching + l.sending + l.head
	s.fetch(l)
	s.send(q, l)
	q.retire(l)
	return l.fetching+l.sending+l.head != before
}

func (s *session) isLong(p *piece) bool { return p.bodyBytes() > s.link.terms.InlineBytes }

// fetch starts to copy sources from the GPU.
func (s *session) fetch(l *outLane) {
	for long := false; !long && l.fetching < l.tail; l.fetching++ {
		p := l.at(l.fetching)
		if !p.source.onGPU() {
			continue
		}
		stage := s.proxy.stage
		from := &stage.shortOut
		if long = s.isLong(p); long {
			from = &stage.longOut
		}
		if !p.slot.take(from, p.source.size, &l.held) {
			return
		}
		p.fetched = stage.download(p.slot.bytes, p.source)
	}
}

func (s *session) send(q *pair, l *outLane) {
	for sentLong := false; l.sending < l.fetching; l.sending++ {
		p := l.at(l.sending)
		long := s.isLong(p)
		if long && sentLong || !p.fetched.Done() {
			return
		}
		sent, ok := s.conn.Send(p.encode(&s.head), p.body())
		if !ok {
			return
		}
		if long {
			p.done, sentLong = sent, true
			s.first, s.dealt = int(q.number)+1, true
		}
	}
}

// deal gives the lanes further turns until the flows are full or no long piece is ready. All their
// announcements then leave in one system call.
func (s *session) deal() {
	for s.dealt {
		s.dealt = false
		for q := range s.inTurn {
			s.send(q, &q.answers)
			s.send(q, &q.requests)
		}
	}
}

func (q *pair) retire(l *outLane) {
	for l.head < l.sending && l.front().done.Done() {
		p := l.front()
		if p.receipt.signalled {
			q.ring.Complete(p.receipt.index)
		}
		p.slot.release()
		l.pop()
	}
}

// abandon drops the pieces of an ended session, each once the GPU has let go of it.
func (s *session) abandon(q *pair, l *outLane) {
	for l.len() > 0 && s.proxy.stage.over(l.front().fetched) {
		p := l.front()
		if p.last && q.ring != nil {
			s.conclude(q, p.receipt)
		}
		p.slot.release()
		l.pop()
	}
}
