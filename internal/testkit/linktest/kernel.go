package linktest

import (
	"context"
	"encoding/binary"
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
)

// A Poster uses a queue as a kernel would. It is up to the test not to overrun the ring.
type Poster struct {
	layout.Queue
	posted, consumed uint32
}

// Posters returns what a kernel finds in a connected link's state: the inbox region and the queues.
func Posters(m *queue.Memory) (layout.Region, []*Poster) {
	var entry layout.Peer
	m.Fill(&entry)
	remote := at[layout.Remote](entry.State + layout.RemoteOffset)
	var posters []*Poster
	for _, q := range unsafe.Slice(at[layout.Queue](remote.Queues), remote.QueueCount) {
		posters = append(posters, &Poster{Queue: q})
	}
	return remote.Inbox, posters
}

func at[T any](address uint64) *T { return (*T)(unsafe.Add(nil, uintptr(address))) }

// Post makes a request ready, and returns the index that it has given to it.
func (p *Poster) Post(r queue.Request) uint16 {
	r.Index = uint16(p.posted)
	return p.PostBlock(Encode(r, p.Number))
}

// PostBlock is Post for any bytes.
func (p *Poster) PostBlock(block [queue.BlockBytes]byte) uint16 {
	*at[[queue.BlockBytes]byte](p.Ring + uint64(p.posted%p.Depth)*queue.BlockBytes) = block
	p.posted++
	at[atomic.Uint32](p.Record + 4).Store(bits.ReverseBytes32(p.posted & 0xffff))
	return uint16(p.posted - 1)
}

// Await consumes the next completion. Its syndrome is zero for a success.
func (p *Poster) Await(ctx context.Context) (index uint16, why queue.Syndrome, err error) {
	entry := p.Completions + uint64(p.consumed%p.CompletionDepth)*queue.BlockBytes
	pacer := queue.NewPacer(time.Hour) // it offers its core to the proxy and the NIC, but never sleeps
	for pacer.Worked(); ctx.Err() == nil; pacer.Pause() {
		last := bits.ReverseBytes32(at[atomic.Uint32](entry + 60).Load())
		if opcode := last >> 4 & 15; opcode != 15 && last&1 == p.consumed/p.CompletionDepth&1 {
			if opcode != 0 {
				why = *at[queue.Syndrome](entry + 55)
			}
			p.consumed++
			at[atomic.Uint32](p.CompletionRecord).Store(bits.ReverseBytes32(p.consumed & 0xffffff))
			return uint16(last >> 16), why, nil
		}
	}
	return 0, 0, context.Cause(ctx)
}

// Encode returns the block of a request for a queue pair. It checks nothing.
func Encode(r queue.Request, number uint32) (block [queue.BlockBytes]byte) {
	be := binary.BigEndian
	var flags uint32
	if r.Signalled {
		flags |= 0x08
	}
	if r.Loose {
		flags |= 0x02
	}
	if r.Fenced {
		flags |= 0x80
	}
	be.PutUint32(block[0:], uint32(r.Index)<<8|uint32(r.Op))
	be.PutUint32(block[8:], flags)
	be.PutUint32(block[12:], uint32(r.Peer))
	be.PutUint64(block[16:], r.Remote)
	be.PutUint32(block[24:], r.RemoteKey)
	used := block[:32]
	if r.Op == queue.FetchAdd || r.Op == queue.CompareSwap || r.Op >= queue.And {
		used = be.AppendUint64(be.AppendUint64(used, r.Operand), r.Compare)
	}
	if r.Inline {
		used = append(be.AppendUint32(used, 1<<31|r.Length), r.Data[:min(r.Length, queue.MaxInline)]...)
	} else {
		used = be.AppendUint64(be.AppendUint32(be.AppendUint32(used, r.Length), r.LocalKey), r.Local)
	}
	be.PutUint32(block[4:], number<<8|uint32(len(used)+15)/16)
	return block
}
