package tcp

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/multipeer/multipeer/internal/queue"
)

// A region is registered memory.
type region struct {
	queue.Buffer
	key   uint32
	use   use
	space *space // the one whose memory it is, if any

	// A window on a GPU has one of these.
	mapped     uint64 // its address in the helper process
	outOfReach error  // why the helper process cannot reach it
}

// A use says who may name a region by its key.
type use uint8

const (
	private use = iota // this rank's kernels
	window             // they and all peers
)

func (n *network) newRegion(b queue.Buffer, u use) *region {
	return &region{Buffer: b, key: n.lastKey.Add(1) &^ spaceBit, use: u}
}

// A regionName is how a peer refers to a region.
type regionName struct {
	Key     uint32 `json:"k"`
	Address uint64 `json:"a"`
}

func (r *region) name() regionName { return regionName{r.key, uint64(r.Ptr)} }

// regions are all of a rank's, by key.
type regions map[uint32]*region

// find returns the memory that a request names, if it may use all of it.
func (all regions) find(byPeer bool, key uint32, address uint64, size uint32) (span, error) {
	r := all[key]
	if r == nil || byPeer && r.use != window {
		return span{}, fmt.Errorf("the key %#x, which is not that of a live window", key)
	}
	if r.outOfReach != nil {
		return span{}, fmt.Errorf("a window that tcp cannot reach: %w", r.outOfReach)
	}
	// An address below the region wraps round to an offset beyond it.
	at := address - uint64(r.Ptr)
	if at > uint64(r.Size) || uint64(size) > uint64(r.Size)-at {
		return span{}, fmt.Errorf("%d bytes at offset %d of a window of %d", size, int64(at), r.Size)
	}
	return span{r, int(at), int(size)}, nil
}

// A span is a range of a region. The zero span is empty.
type span struct {
	region   *region
	at, size int
}

func (s span) part(at, size int) span { return span{s.region, s.at + at, size} }
func (s span) address() uint64        { return uint64(s.region.Ptr.Add(s.at)) }
func (s span) inHelper() uint64       { return s.region.mapped + uint64(s.at) }
func (s span) onGPU() bool            { return s.region != nil && s.region.Host == nil }

// isIn reports whether a span is part of a region that chosen picks.
func (s span) isIn(chosen func(*region) bool) bool { return s.region != nil && chosen(s.region) }

// bytes returns a span that is not on the GPU.
func (s span) bytes() []byte { return s.region.Host[s.at : s.at+s.size] }

// overlaps compares addresses, since two regions may share memory.
func (s span) overlaps(t span) bool {
	return s.size > 0 && t.size > 0 && s.address() < t.address()+uint64(t.size) && t.address() < s.address()+uint64(s.size)
}

// isWord reports whether a write to the span must be one store.
func (s span) isWord() bool {
	return (s.size == 4 || s.size == wordBytes) && s.address()%uint64(s.size) == 0
}

// wordOf returns the value of 4 or 8 bytes.
func wordOf(b []byte) uint64 {
	if len(b) == 4 {
		return uint64(binary.NativeEndian.Uint32(b))
	}
	return binary.NativeEndian.Uint64(b)
}

func (s span) word() *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&s.bytes()[0])) }

func (s span) halfWord() *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&s.bytes()[0])) }

// write fills a span that is not on the GPU.
func (s span) write(body []byte) {
	switch {
	case !s.isWord():
		copy(s.bytes(), body)
	case s.size == wordBytes:
		s.word().Store(wordOf(body))
	default:
		s.halfWord().Store(uint32(wordOf(body)))
	}
}

// update carries out an atomic on a span that is not on the GPU, and returns the old word.
func (s span) update(h *header) uint64 {
	for word := s.halfWord(); s.size == 4; {
		if old := word.Load(); word.CompareAndSwap(old, uint32(h.update(uint64(old)))) {
			return uint64(old)
		}
	}
	for word := s.word(); ; {
		if old := word.Load(); word.CompareAndSwap(old, h.update(old)) {
			return old
		}
	}
}
