package socket

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/driver"
	"github.com/multipeer/multipeer/internal/flow"
)

// poolSlots is the number of slots in each pool.
const poolSlots = 64

// A stage lies between the sockets and GPU memory: pinned slots, and a stream of copies each way.
//
// No pool serves both directions, or short and long bodies. So what waits for a slot never waits for
// something that is queued behind it, here or at the peer.
type stage struct {
	up, down          driver.Mover
	shortIn, longIn   pool
	shortOut, longOut pool
	// word is one slot. An atomic holds it from its load to its store, which keeps all others out.
	word     pool
	updating int
	turns    line
	err      error

	buffer  *device.Buffer
	streams []io.Closer
}

func newStage(dev *device.Device, o Options) (*stage, error) {
	buffer, err := dev.AllocHost(2*poolSlots*(o.ChunkBytes+o.InlineBytes) + wordBytes)
	if err != nil {
		return nil, fmt.Errorf("no pinned memory for staging: %w", err)
	}
	s := &stage{buffer: buffer}
	rest := s.longIn.carve(buffer.Bytes(), poolSlots, o.ChunkBytes)
	rest = s.longOut.carve(rest, poolSlots, o.ChunkBytes)
	rest = s.shortIn.carve(rest, poolSlots, o.InlineBytes)
	rest = s.shortOut.carve(rest, poolSlots, o.InlineBytes)
	s.word.carve(rest, 1, wordBytes)

	for _, mover := range []*driver.Mover{&s.up, &s.down} {
		owned, err := driver.Adopt(dev, func(d driver.Device) (_ io.Closer, err error) {
			*mover, err = d.NewMover()
			return *mover, err
		})
		if err != nil {
			return nil, errors.Join(err, s.close())
		}
		s.streams = append(s.streams, owned)
	}
	return s, nil
}

func (s *stage) close() (err error) {
	for _, c := range s.streams {
		err = errors.Join(err, c.Close())
	}
	return errors.Join(err, s.buffer.Free())
}

func after(m driver.Mover, progress uint64) flow.Ticket {
	return flow.Ticket{Counter: m.Progress(), Value: progress}
}

func (s *stage) download(dst []byte, src span) flow.Ticket {
	return after(s.down, s.down.Download(dst, src.address()))
}

func (s *stage) upload(dst span, src []byte) flow.Ticket {
	return after(s.up, s.up.Upload(dst.address(), src))
}

func (s *stage) store(dst span, value uint64) flow.Ticket {
	return after(s.up, s.up.Store(dst.address(), value, dst.size))
}

// load is a download that follows all uploads and stores so far.
func (s *stage) load(dst []byte, src span) flow.Ticket {
	return after(s.up, s.up.Download(dst, src.address()))
}

// commit follows the copies of a pass. Its error is for good.
func (s *stage) commit() error {
	s.err = cmp.Or(s.up.Commit(), s.down.Commit())
	return s.err
}

// over reports whether a copy is done, or never will be. Without a stage there are no copies.
func (s *stage) over(copied flow.Ticket) bool { return copied.Done() || s.err != nil }

// A line holds the lanes that wait for the word, the longest waiter first. Without it, ranks that spin on
// a lock would keep out the atomic that gives it up.
type line []*inLane

// isNext puts a lane in line unless it is there, and reports whether it stands first.
func (q *line) isNext(l *inLane) bool {
	if !l.inLine {
		*q, l.inLine = append(*q, l), true
	}
	return (*q)[0] == l
}

func (q *line) leave(l *inLane) {
	at := slices.Index(*q, l)
	*q, l.inLine = slices.Delete(*q, at, at+1), false
}

// A pool is the free slots of one size.
type pool struct{ free [][]byte }

// carve fills the pool from the start of memory, and returns the rest.
func (p *pool) carve(memory []byte, slots, size int) []byte {
	for range slots {
		p.free, memory = append(p.free, memory[:size:size]), memory[size:]
	}
	return memory
}

// A lease is a slot that was taken from a pool. The zero lease holds none.
type lease struct {
	bytes []byte
	pool  *pool
	held  *int
}

// take leases a slot to a user that holds *held already, but only while more than that are free. Busy users
// then end up with equal shares, and with one more share left for whoever comes next.
func (l *lease) take(p *pool, size int, held *int) bool {
	last := len(p.free) - 1
	if last < *held {
		return false
	}
	*l = lease{p.free[last][:size], p, held}
	p.free = p.free[:last]
	*held++
	return true
}

func (l *lease) release() {
	if l.pool != nil {
		l.pool.free = append(l.pool.free, l.bytes)
		*l.held--
		*l = lease{}
	}
}
