package tcp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/internal/queue"
)

const (
	// A session stops receiving while its arrivals take up maxBacklog bytes. That cannot deadlock, because an
	// arrival never waits for a later message, nor for this end to send something.
	maxBacklog   = 4 << 20
	arrivalBytes = 256
	// burst is the most messages that one pass takes from one peer.
	burst = 256
)

// An arrival is one message that has passed its checks and is waiting to take effect.
type arrival struct {
	header
	target span
	slot   lease
	old    uint64 // what an atomic found

	fills, counts *page // the page of a ring that it writes to, or whose count it advances

	long   flow.LongBody // a long body; a short one is in the pipeline's buffer
	placed bool          // the long body has been given a destination
	landed flow.Ticket   // the long body is at its destination
	copied flow.Ticket   // the last copy to or from the GPU is done
}

func (a *arrival) shortBytes() int { return a.bodyBytes() - a.long.Size }

// An inPipeline holds arrivals that are started and then retired. Each step keeps their order.
type inPipeline struct {
	fifo[arrival]
	starting int          // the next arrival to start
	bodies   bytes.Buffer // the short ones, from that arrival's on
	held     holder       // staging slots, for short bodies
	listed   bool         // it is in the staging's waitList
	// count is the number of retired arrivals. Adding to it is an acquire and a release, so it also keeps the plain
	// stores of one arrival from being seen before those of the last.
	count atomic.Uint64
}

func (l *inPipeline) uses(chosen func(*region) bool) bool {
	for a := range l.all() {
		if a.target.isIn(chosen) {
			return true
		}
	}
	return false
}

// A place is an arrival's place in its pipeline.
type place struct {
	pipeline *inPipeline
	number   int
}

// receive checks the peer's messages and sorts them into pipelines.
func (s *session) receive() (worked bool) {
	var m flow.Message
	for n := 0; n < burst && s.cause == nil && !s.gotBye && s.backlog < maxBacklog && s.conn.Next(&m); n++ {
		if err := s.admit(&m); errors.Is(err, errNoMemory) {
			s.exhaust(err)
		} else if err != nil {
			s.fail(fmt.Errorf("refused %w", err), queue.NoAnswer)
		}
		worked = true
	}
	return worked
}

func (s *session) admit(m *flow.Message) error {
	var h header
	if err := h.decode(m.Head, m.Size()); err != nil {
		return err
	}
	switch settings := &s.settings; {
	case h.queue >= queue.MaxSharedQueues:
		return fmt.Errorf("a request for queue %d of %d", h.queue, queue.MaxSharedQueues)
	case int(h.size) > settings.ChunkBytes || len(m.Body) > settings.InlineBytes:
		return fmt.Errorf("a chunk of %d bytes, which is more than was agreed", h.size)
	case h.op == opBye:
		s.gotBye, s.delivered = true, h.operand
		return nil
	}
	a := arrival{header: h, long: m.Long}
	pipeline, err := s.route(s.queue(int(h.queue)), &a)
	if err != nil {
		return err
	}
	if m.Long.Size > 0 {
		*s.unplaced.push() = place{pipeline, pipeline.tail}
	}
	*pipeline.push() = a
	pipeline.bodies.Write(m.Body)
	s.backlog += arrivalBytes + len(m.Body)
	return nil
}

// route returns an arrival's pipeline, and finds the memory that it concerns.
func (s *session) route(q *queuePair, a *arrival) (_ *inPipeline, err error) {
	switch {
	case a.op == opProbe:
	case a.op == opAnswer:
		if q.expected.len() == 0 || q.expected.front().size != int(a.size) {
			return nil, fmt.Errorf("an answer of %d bytes that nothing has asked for", a.size)
		}
		a.target = *q.expected.front()
		q.expected.pop()
		return &q.results, nil
	case a.key&spaceBit != 0:
		err = s.network.placeInInbox(s.peer, a)
	default:
		a.target, err = s.network.regions.find(true, a.key, a.address, a.remaining)
		a.target.size = int(a.size)
	}
	if err != nil && !errors.Is(err, errNoMemory) {
		err = fmt.Errorf("a request that names %w", err)
	}
	return &q.arrivals, err
}

// placeLongBodies gives each long body its destination, in the order in which they were sent.
//
// A long body goes straight into host memory, without waiting for the earlier arrivals of its pipeline unless it
// overlaps one. So one queue can keep all flows busy, and yet no later request overtakes the body.
func (s *session) placeLongBodies() (worked bool) {
	for ; s.unplaced.len() > 0; s.unplaced.pop() {
		p := s.unplaced.front()
		a := p.pipeline.at(p.number)
		var dst []byte
		if !a.target.onGPU() {
			if p.clashes() {
				break
			}
			dst = a.target.bytes()
		} else if dst = a.slot.bytes; dst == nil {
			if !a.slot.take(&s.network.staging.longIn, a.target.size, &s.held) {
				break
			}
			dst = a.slot.bytes
		}
		if a.landed, a.placed = s.conn.Receive(a.long, dst); !a.placed {
			break
		}
		worked = true
	}
	return worked
}

func (p *place) clashes() bool {
	target := p.pipeline.at(p.number).target
	for i := p.pipeline.head; i < p.number; i++ {
		if p.pipeline.at(i).target.overlaps(target) {
			return true
		}
	}
	return false
}

// apply lets a pipeline's arrivals take effect.
func (s *session) apply(q *queuePair, l *inPipeline) (worked bool) {
	for ; ; worked = true {
		switch {
		case l.head < l.starting && l.front().copied.Done():
			s.answer(q, l.front())
			s.drop(l)
			l.count.Add(1)
		case l.starting < l.tail && s.start(l, l.at(l.starting)):
			l.starting++
		default:
			return worked
		}
	}
}

// start carries out an arrival or hands it to the GPU, unless it must wait. The GPU's stream keeps the order
// of all that it is handed; the CPU acts only once the arrival is the first in its pipeline.
func (s *session) start(l *inPipeline, a *arrival) bool {
	switch {
	case a.op == opRead || a.size == 0:
		return true // it acts when it is retired
	case a.long.Size > 0 && (!a.placed || !a.landed.Done()):
		return false
	case a.target.onGPU():
		return s.network.staging.start(l, a)
	case a.long.Size > 0:
		return true
	case l.starting > l.head:
		return false
	case a.op.isAtomic():
		a.old = a.target.update(&a.header)
	default:
		a.target.write(l.bodies.Next(a.target.size))
	}
	return true
}

// start is [session.start] for a write or an atomic on the GPU.
func (s *staging) start(l *inPipeline, a *arrival) bool {
	switch {
	case a.op.isAtomic():
		return s.update(l, a)
	case a.long.Size > 0:
	case a.target.isWord():
		a.copied = s.store(a.target, wordOf(l.bodies.Next(a.target.size)))
		return true
	case a.slot.take(&s.shortIn, a.target.size, &l.held):
		copy(a.slot.bytes, l.bodies.Next(a.target.size))
	default:
		return false
	}
	a.copied = s.upload(a.target, a.slot.bytes)
	return true
}

// update takes an atomic on the GPU one step further, and reports whether its store is on the way.
func (s *staging) update(l *inPipeline, a *arrival) bool {
	if a.slot.bytes == nil {
		if !s.waiting.isNext(l) || !a.slot.take(&s.word, a.target.size, &s.updating) {
			return false
		}
		s.waiting.leave(l)
		a.copied = s.load(a.slot.bytes, a.target)
	}
	if !a.copied.Done() {
		return false
	}
	a.old = wordOf(a.slot.bytes)
	if value := a.update(a.old); value != a.old {
		a.copied = s.store(a.target, value)
	}
	a.slot.release()
	return true
}

var errUnreadAnswers = errors.New("refused a peer that sends requests and does not read their answers")

// answer retires an arrival, after all before it have taken effect. It counts a write to a window, and queues
// the answer to a read, an atomic or a probe.
func (s *session) answer(q *queuePair, a *arrival) {
	if a.op == opWrite && a.target.region.use == window {
		s.landed++
	}
	if a.counts != nil && a.counts.uncounted > 0 {
		a.counts.uncounted--
	}
	if a.op.hasBody() {
		return
	}
	if q.answers.tail-q.answers.sending >= maxPieces {
		s.fail(errUnreadAnswers, queue.NoAnswer)
		return
	}
	p := q.answers.add(header{op: opAnswer, queue: q.number, size: a.size})
	if a.op.isAtomic() {
		binary.LittleEndian.PutUint64(p.data[:], a.old) // of which a word of 4 bytes takes the low half
	} else {
		p.source = a.target
	}
}

// drop removes a pipeline's first arrival.
func (s *session) drop(l *inPipeline) {
	s.backlog -= arrivalBytes + l.front().shortBytes()
	if p := l.front().fills; p != nil {
		p.writes--
	}
	l.front().slot.release()
	l.pop()
}

// discard drops the arrivals of an ended session, each once no copy to or from the GPU uses it.
func (s *session) discard(l *inPipeline) {
	if l.listed {
		s.network.staging.waiting.leave(l)
	}
	for l.len() > 0 && s.network.staging.over(l.front().copied) {
		s.drop(l)
	}
}
