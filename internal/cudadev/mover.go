package cudadev

import (
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/multipeer/multipeer/internal/cuda"
	"github.com/multipeer/multipeer/internal/driver"
)

// A mover's progress is a word of pinned memory that its stream writes. Polling that costs no call, and
// unlike the query of an event it is allowed while another thread captures a graph.
type mover struct {
	object[cuda.Stream]
	hot       *cuda.HotStream
	progress  *atomic.Uint64
	address   cuda.Ptr // of progress
	committed uint64
	pending   bool
	err       error
}

func (d *primary) NewMover() (driver.Mover, error) {
	m := &mover{object: object[cuda.Stream]{dev: d}}
	return m, d.build(&m.undo, func() error {
		word, address, err := allocPinned(d.cu, &m.undo, 8)
		if err != nil {
			return err
		}
		clear(word)
		m.progress, m.address = (*atomic.Uint64)(unsafe.Pointer(&word[0])), address
		// Kernels wait for this stream, so it gets the highest priority, to which the driver clamps.
		err = m.create(func(s *cuda.Stream) error {
			return d.cu.StreamCreateWithPriority(s, cuda.StreamNonBlocking, math.MinInt16)
		}, d.cu.StreamDestroy)
		m.hot = d.cu.Hot(d.ctx, m.handle)
		return err
	})
}

func (m *mover) Upload(dst uint64, src []byte) uint64 {
	return m.queue(func() error { return m.hot.MemcpyToDevice(dst, src) })
}

func (m *mover) Download(dst []byte, src uint64) uint64 {
	return m.queue(func() error { return m.hot.MemcpyToHost(dst, src) })
}

func (m *mover) Store(dst, value uint64, size int) uint64 {
	return m.queue(func() error { return m.hot.WriteValue(dst, value, size) })
}

func (m *mover) queue(work func() error) uint64 {
	if m.err == nil {
		m.err, m.pending = work(), true
	}
	return m.committed + 1
}

func (m *mover) Commit() error {
	if m.pending && m.err == nil {
		m.committed++
		m.err, m.pending = m.hot.WriteValue(m.address, m.committed, 8), false
	}
	return m.err
}

func (m *mover) Progress() *atomic.Uint64 { return m.progress }
