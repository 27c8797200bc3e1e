package flow

import (
	"sync/atomic"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

const (
	// depth is how many bodies a flow holds in each direction.
	depth = 256
	// batch is the most bodies that one system call sends.
	batch = 16
)

// A belt passes the bodies of one direction from the engine's owner to a pump.
type belt struct {
	bodies      [depth][]byte
	posted      atomic.Uint64 // bodies
	postedBytes uint64
	_           cpu.CacheLinePad

	done  atomic.Uint64 // bodies
	moved atomic.Uint64 // bytes
	_     cpu.CacheLinePad
}

func (b *belt) busy() bool      { return b.posted.Load() != b.done.Load() }
func (b *belt) full() bool      { return b.posted.Load()-b.done.Load() == depth }
func (b *belt) backlog() uint64 { return b.postedBytes - b.moved.Load() }

func (b *belt) post(body []byte) Ticket {
	b.bodies[b.posted.Load()%depth] = body
	b.postedBytes += uint64(len(body))
	return Ticket{&b.done, b.posted.Add(1)}
}

// send offers the waiting bodies to a socket in one system call, which is faster than a call for each, and
// reports whether it took any bytes.
func (b *belt) send(fd int) (bool, error) {
	if !b.busy() {
		return false, nil
	}
	var parts [batch]unix.Iovec
	first := b.done.Load()
	count := min(b.posted.Load()-first, batch)
	for i := range count {
		body := b.bodies[(first+i)%depth]
		parts[i].Base = &body[0]
		parts[i].SetLen(len(body))
	}
	n, err := sendParts(fd, parts[:count])
	b.advance(n)
	return n > 0, err
}

// receive makes one system call for the oldest body, and reports whether any bytes came.
func (b *belt) receive(fd int) (bool, error) {
	if !b.busy() {
		return false, nil
	}
	n, err := receive(fd, b.bodies[b.done.Load()%depth])
	b.advance(n)
	return n > 0, err
}

// advance takes n bytes off the oldest bodies.
func (b *belt) advance(n int) {
	for n > 0 {
		rest := &b.bodies[b.done.Load()%depth]
		part := min(n, len(*rest))
		b.moved.Add(uint64(part))
		if *rest, n = (*rest)[part:], n-part; len(*rest) == 0 {
			*rest = nil
			b.done.Add(1)
		}
	}
}
