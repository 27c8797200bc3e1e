package tcp

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/internal/queue"
)

// maxPieces is the most pieces of one queue that are under way. Both ends know it, because it bounds the answers
// that one can owe the other.
const maxPieces = 256

// A queuePair carries what one of the kernels' queues sends to one peer, and what the peer's queue of that number
// sends here. It has four ordered pipelines: this end's requests go out and their results come in, and the peer's
// requests arrive and their answers go out. No pipeline ever waits for one of another queuePair.
//
// A question is a request that gets an answer: a read, an atomic or a probe.
type queuePair struct {
	number uint8
	place  int // in its session's list

	waiting   fifo[request] // taken from the ring, and not yet all cut into pieces
	cutBytes  int           // of the first of those
	loose     bytes.Buffer  // the bodies of the loose writes that have not been sent
	unflushed bool          // there has been a write since the last question

	requests outPipeline
	expected fifo[span] // where the answers to come belong
	asked    uint64     // questions so far; results.count of them are answered
	results  inPipeline

	arrivals inPipeline
	answers  outPipeline
}

// A request is one of the kernels', or a probe of [network.Drain].
type request struct {
	queue.Request
	local   span // its memory here
	receipt receipt
}

// A receipt is what is kept of a request in order to complete it. The zero receipt completes nothing.
type receipt struct {
	ring   *queue.SharedRing
	probes *int // counts down, for a probe
	index  uint16
	// needsNoData is set if the request can succeed although the peer has left: a write, a flush or a signal.
	needsNoData bool
	// flushes is set if the request promises that the earlier writes have arrived.
	flushes bool
}

func (r *receipt) finish(why queue.Syndrome) {
	if r.ring != nil {
		r.ring.Finish(r.index, why)
	} else if r.probes != nil {
		*r.probes--
	}
}

// quiet reports whether the queue pair has nothing to do.
func (q *queuePair) quiet() bool {
	return q.waiting.len()|q.requests.len()|q.answers.len()|q.arrivals.len()|q.results.len() == 0
}

// uses reports whether any work that is under way may still touch a region that chosen picks.
func (q *queuePair) uses(chosen func(*region) bool) bool {
	for dst := range q.expected.all() {
		if dst.isIn(chosen) {
			return true
		}
	}
	for r := range q.waiting.all() {
		if r.local.isIn(chosen) {
			return true
		}
	}
	return q.requests.uses(chosen) || q.answers.uses(chosen) || q.arrivals.uses(chosen) || q.results.uses(chosen)
}

// takeRequests hands all that the kernels have queued to the sessions of its peers. A ring bounds how many
// requests wait there.
func (n *network) takeRequests() (worked bool) {
	for number, ring := range n.queues.Rings {
		for count := ring.Pending(); count > 0 && !n.leaving; count-- {
			n.takeRequest(number, ring)
			worked = true
		}
	}
	return worked
}

// takeRequest takes one request. A bad one breaks its peer's session.
func (n *network) takeRequest(number int, ring *queue.SharedRing) {
	r, why := &n.request, queue.BadRequest
	_, err := ring.Next(r)
	rank := int(r.Peer)
	if rank < 0 || rank >= n.ranks {
		rank, err = n.job.Rank, fmt.Errorf("request is for rank %d of %d", rank, n.ranks)
	}
	var local span
	if err == nil && !r.Inline {
		if local, err = n.regions.find(false, r.LocalKey, r.Local, r.Length); err == nil && r.Op == queue.Fetch {
			if err = n.fetch(r, local); err == nil {
				ring.Finish(r.Index, 0)
				return
			}
		}
		if err != nil {
			err, why = fmt.Errorf("request names %w", err), queue.LocalProtection
		}
	}
	s, toInbox := n.session(rank), r.RemoteKey&spaceBit != 0
	if err != nil {
		s.abort(fmt.Errorf("a kernel's %w", err), why)
		s.syndrome = cmp.Or(s.syndrome, why) // also if the peer had left
	}
	q := s.queue(number)
	if r.Loose = r.Loose && r.Inline && !s.ended; r.Loose {
		if q.loose.Write(r.Data[:r.Length]); q.join(r) {
			return
		}
	}
	*q.waiting.push() = request{*r, local, receipt{
		ring: ring, index: r.Index, needsNoData: r.Op == queue.Write || toInbox, flushes: r.Op == queue.Read && toInbox,
	}}
	s.wake()
}

// join makes a loose write a part of the one before, if it continues that. The target then makes one copy for the
// puts of a whole warp. The joined write completes as its last part, so the earlier ones have nothing left to wait for.
func (q *queuePair) join(r *queue.Request) bool {
	if q.waiting.len() == 0 {
		return false
	}
	last := q.waiting.at(q.waiting.tail - 1)
	if !last.Loose || last.RemoteKey != r.RemoteKey || last.Remote+uint64(last.Length) != r.Remote || last.Length+r.Length > minInline {
		return false
	}
	last.receipt.finish(0)
	last.Length, last.receipt.index = last.Length+r.Length, r.Index
	return true
}

// probe queues a probe behind all requests that may not have taken effect. It returns the count of those probes,
// which falls as they are answered, or when the session ends.
func (s *session) probe() *int {
	count := new(int)
	for _, q := range s.queues {
		if q.unflushed || q.waiting.len()+q.requests.len() > 0 {
			q.waiting.push().receipt.probes = count
			*count++
			s.wake()
		}
	}
	return count
}

// cut turns the waiting requests into pieces, until maxPieces are under way.
func (s *session) cut(q *queuePair) (worked bool) {
	for ; s.cause == nil && q.waiting.len() > 0 && q.requests.len() < maxPieces; worked = true {
		switch r := q.waiting.front(); {
		case r.receipt.probes != nil:
			p := q.requests.add(header{op: opProbe, queue: q.number})
			p.receipt = r.receipt
			q.ask(p, span{})
			q.waiting.pop()
		case q.cutBytes == 0 && r.Fenced && q.results.count.Load() < q.asked:
			return worked
		default:
			s.cutPiece(q, r)
		}
	}
	return worked
}

func opcodeOf(op queue.Op) opcode {
	switch op {
	case queue.Write:
		return opWrite
	case queue.Read:
		return opRead
	case queue.FetchAdd:
		return opFetchAdd
	case queue.CompareSwap:
		return opCompareSwap
	}
	return opAnd + opcode(op-queue.And)
}

func (s *session) cutPiece(q *queuePair, r *request) {
	at, left := q.cutBytes, int(r.Length)-q.cutBytes
	size := min(left, s.settings.ChunkBytes)
	p := q.requests.add(header{
		op: opcodeOf(r.Op), queue: q.number, key: r.RemoteKey, address: r.Remote + uint64(at),
		size: uint32(size), remaining: uint32(left), operand: r.Operand, compare: r.Compare,
	})
	switch {
	case r.Op != queue.Write:
		q.ask(p, r.local.part(at, size))
	case r.Loose:
		p.loose, q.unflushed = true, true
	case r.Inline:
		p.data, q.unflushed = r.Data, true
	default:
		p.source, q.unflushed = r.local.part(at, size), true
	}
	s.countWrite(r)
	if q.cutBytes += size; size == left {
		p.receipt, q.cutBytes = r.receipt, 0
		q.waiting.pop()
	}
}

// ask makes a piece a question, which is done when its answer is in dst.
func (q *queuePair) ask(p *piece, dst span) {
	*q.expected.push() = dst
	q.asked++
	p.done, q.unflushed = flow.Ticket{Counter: &q.results.count, Value: q.asked}, false
}

func (s *session) countWrite(r *request) {
	if r.Op == queue.Write && r.RemoteKey&spaceBit == 0 {
		s.written++
	}
}

var (
	errLeft = errors.New("the peer closed its transport while a kernel here still read from its window")
	errLost = errors.New("the peer closed its transport before a put had reached it, so a flush here cannot succeed")
)

// finishUnsent completes or fails a request that the session will never carry out.
func (s *session) finishUnsent(r receipt) {
	switch {
	case s.syndrome != 0 || r.ring == nil:
	case !r.needsNoData:
		s.report(errLeft)
		s.syndrome = queue.NoAnswer
	case r.flushes && s.written > s.delivered:
		s.report(errLost)
		s.syndrome = queue.NoAnswer
	}
	r.finish(s.syndrome)
}
