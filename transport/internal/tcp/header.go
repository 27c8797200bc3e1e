package tcp

import (
	"encoding/binary"
	"fmt"
)

// An opcode says what a message between two proxies is.
type opcode uint8

const (
	opWrite    opcode = iota + 1 // has a body
	opRead                       // answered with the bytes
	opFetchAdd                   // answered with the old word, like all atomics up to opSwap
	opCompareSwap
	opAnd
	opOr
	opXor
	opSwap
	opProbe  // answered with nothing, once all before it has taken effect
	opAnswer // has a body; it answers the oldest read, atomic or probe of its queue
	opBye    // the sender leaves in good order; operand counts the writes that reached its windows
)

func (op opcode) hasBody() bool  { return op == opWrite || op == opAnswer }
func (op opcode) isAtomic() bool { return op >= opFetchAdd && op <= opSwap }

const (
	headerBytes = 38
	wordBytes   = 8
)

// A header is the head of a message: one request, or one chunk of a long one. It travels little-endian.
type header struct {
	op      opcode
	queue   uint8
	key     uint32
	address uint64
	size    uint32
	// remaining counts the bytes of the whole request from address on. With it, a request that ends out of bounds is
	// refused at its first chunk, before it has changed anything.
	remaining        uint32
	operand, compare uint64
}

func (h *header) encode(b *[headerBytes]byte) []byte {
	le := binary.LittleEndian
	b[0], b[1] = byte(h.op), h.queue
	le.PutUint32(b[2:], h.key)
	le.PutUint64(b[6:], h.address)
	le.PutUint32(b[14:], h.size)
	le.PutUint32(b[18:], h.remaining)
	le.PutUint64(b[22:], h.operand)
	le.PutUint64(b[30:], h.compare)
	return b[:]
}

// decode reads the head of a message with that long a body, and checks all that can be checked without the session.
func (h *header) decode(b []byte, body int) error {
	if len(b) != headerBytes {
		return fmt.Errorf("a header of %d bytes", len(b))
	}
	le := binary.LittleEndian
	*h = header{
		op: opcode(b[0]), queue: b[1], key: le.Uint32(b[2:]), address: le.Uint64(b[6:]),
		size: le.Uint32(b[14:]), remaining: le.Uint32(b[18:]), operand: le.Uint64(b[22:]), compare: le.Uint64(b[30:]),
	}
	if want := h.bodyBytes(); body != want {
		return fmt.Errorf("a body of %d bytes where %d belong", body, want)
	}
	if !h.wellFormed() {
		return fmt.Errorf("the malformed request %+v", *h)
	}
	return nil
}

func (h *header) bodyBytes() int {
	if h.op.hasBody() {
		return int(h.size)
	}
	return 0
}

func (h *header) wellFormed() bool {
	if h.op.isAtomic() {
		return (h.size == 4 || h.size == wordBytes) && h.remaining == h.size && h.address%uint64(h.size) == 0
	}
	switch h.op {
	case opWrite, opRead:
		return h.size > 0 && h.size <= h.remaining
	case opProbe, opBye:
		return h.size == 0
	}
	return h.op == opAnswer
}

// update returns what an atomic makes of a word. Only the low bytes count, as many as the word has.
func (h *header) update(old uint64) uint64 {
	switch {
	case h.op == opFetchAdd:
		return old + h.operand
	case h.op == opAnd:
		return old & h.operand
	case h.op == opOr:
		return old | h.operand
	case h.op == opXor:
		return old ^ h.operand
	case h.op == opSwap || old == h.compare:
		return h.operand
	}
	return old
}
