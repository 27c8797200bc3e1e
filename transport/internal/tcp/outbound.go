package tcp

import (
	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/internal/queue"
)

// A piece is one message on its way out: a request, an answer, or one chunk of a long request.
type piece struct {
	header
	source span                  // where the body is, unless it is in data
	data   [queue.MaxInline]byte // an inline body
	loose  bool                  // the body is the next in its queue pair's buffer
	slot   lease                 // staging for a source on the GPU

	fetched flow.Ticket // the body is in the slot
	done    flow.Ticket // the body may be reused, or the answer has come

	receipt receipt // of the last piece of a request
}

func (p *piece) body(q *queuePair) []byte {
	switch {
	case p.loose:
		return q.loose.Bytes()[:p.size]
	case p.source.onGPU():
		return p.slot.bytes
	case p.source.region != nil:
		return p.source.bytes()
	}
	return p.data[:p.bodyBytes()] // short enough for Send to copy, so the piece may move
}

// An outPipeline holds pieces that are fetched from the GPU, sent and retired. Each step keeps their order.
type outPipeline struct {
	fifo[piece]
	fetching, sending int    // the next piece for that step
	held              holder // staging slots
}

func (l *outPipeline) add(h header) *piece {
	p := l.push()
	p.header = h
	return p
}

func (l *outPipeline) uses(chosen func(*region) bool) bool {
	for p := range l.all() {
		if p.source.isIn(chosen) {
			return true
		}
	}
	return false
}

// advance moves a pipeline on by any number of short pieces, but by about a chunk of long ones at most, so that the
// queue pairs take turns at the flows.
func (s *session) advance(q *queuePair, l *outPipeline) (worked, sentLong bool) {
	if l.len() == 0 {
		return false, false
	}
	before := l.fetching + l.sending + l.head
	s.fetch(l)
	sentLong = s.send(q, l)
	l.retire()
	return l.fetching+l.sending+l.head != before, sentLong
}

func (s *session) isLong(p *piece) bool { return p.bodyBytes() > s.settings.InlineBytes }

// fetch starts to copy sources from the GPU.
func (s *session) fetch(l *outPipeline) {
	for budget := s.settings.ChunkBytes; budget > 0 && l.fetching < l.tail; l.fetching++ {
		p := l.at(l.fetching)
		if !p.source.onGPU() {
			continue
		}
		staging := s.network.staging
		from := &staging.shortOut
		if s.isLong(p) {
			from, budget = &staging.longOut, budget-p.source.size
		}
		if !p.slot.take(from, p.source.size, &l.held) {
			return
		}
		p.fetched = staging.download(p.slot.bytes, p.source)
	}
}

// send sends the pieces that are ready, until the long ones make up a chunk.
func (s *session) send(q *queuePair, l *outPipeline) (sentLong bool) {
	for budget := s.settings.ChunkBytes; l.sending < l.fetching; l.sending++ {
		p := l.at(l.sending)
		long := s.isLong(p)
		if long && budget <= 0 || !p.fetched.Done() {
			break
		}
		sent, ok := s.conn.Send(p.encode(&s.head), p.body(q))
		if !ok {
			break
		}
		if p.loose {
			q.loose.Next(int(p.size))
		}
		if long {
			p.done, sentLong, budget = sent, true, budget-p.bodyBytes()
			s.first = q.place + 1
		}
	}
	return sentLong
}

// fillFlows gives the pipelines further turns until the flows are full or no long piece is ready. All their
// announcements then leave in one system call.
func (s *session) fillFlows() {
	for again := true; again; {
		again = false
		for q := range s.inTurn {
			again = s.send(q, &q.answers) || again
			again = s.send(q, &q.requests) || again
		}
	}
}

func (l *outPipeline) retire() {
	for l.head < l.sending && l.front().done.Done() {
		p := l.front()
		p.receipt.finish(0)
		p.slot.release()
		l.pop()
	}
}

// abandon drops the pieces of an ended session, each once no copy from the GPU uses it.
func (s *session) abandon(l *outPipeline) {
	for l.len() > 0 && s.network.staging.over(l.front().fetched) {
		p := l.front()
		s.finishUnsent(p.receipt)
		p.slot.release()
		l.pop()
	}
}
