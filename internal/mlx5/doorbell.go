package mlx5

import (
	"math/bits"
	"sync/atomic"
	"unsafe"
)

// A Bell rings a queue pair's doorbell for a kernel that can write only its record.
type Bell struct {
	record   *uint32
	register uint64
	number   uint32
	rung     uint32 // the record as it was last seen
}

// NewBell returns the bell of the queue pair with that number, which has had no request yet.
func NewBell(r Rings, number uint32) *Bell {
	return &Bell{record: (*uint32)(unsafe.Add(nil, uintptr(r.Record)+4*sendRecord)), register: r.Doorbell, number: number}
}

// Ring tells the NIC of the requests that the record has gained, and reports whether there were any.
func (b *Bell) Ring() bool {
	record := atomic.LoadUint32(b.record)
	if record == b.rung {
		return false
	}
	b.rung = record
	// The doorbell has the form of a request's first 8 bytes, of which the NIC reads the index and the
	// queue pair. They are not copied from the ring, whose slot the kernel may be using again by now.
	index := uint64(uint16(bits.ReverseBytes32(record)))
	store(b.register, bits.ReverseBytes64(index<<40|uint64(b.number)<<8))
	return true
}

// store writes a device's register once, after all earlier accesses, and pushes the write out of the
// CPU's combining buffer. Go's atomics do not serve: on amd64 a store is an exchange, which would read
// the register, and on arm64 they order only what other CPUs see.
func store(register, value uint64)
