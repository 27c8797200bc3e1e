package layout

import (
	"fmt"
	"structs"
	"sync/atomic"
	"time"
)

const (
	posts      = 1024
	sealFactor = 0x9e3779b1
	ageShift   = 20
)

// post is one place on a host page's board: multipeer::detail::Post.
type post struct {
	_               structs.HostLayout
	key, want, seen atomic.Uint64
	stamp           atomic.Uint64 // the seal and the age; 0 once it has been taken
}

// A LongWait is a kernel's wait that has lasted 10 ms or more. Its Code is Pending.
type LongWait struct {
	Fault
	Age time.Duration
}

func (w LongWait) String() string {
	return fmt.Sprintf("%s (wanted %d, saw %d) for %v", w.Activity(), w.Want, w.Seen, w.Age.Round(time.Millisecond))
}

// TakeLongWaits returns what kernels have posted since the last call. A wait posts every few
// milliseconds while it lasts, so it may be there many times, or have been overwritten for now.
func (p *HostPage) TakeLongWaits() (waits []LongWait) {
	for i := range p.board {
		post := &p.board[i]
		if post.stamp.Load() == 0 {
			continue
		}
		stamp, key := post.stamp.Swap(0), post.key.Load()
		whom, index := uint32(key>>32), uint32(key)
		w := LongWait{
			Fault{Code: Pending, Wait: Wait(whom & 0xff), Peer: int(int32(whom) >> 8), Index: int(index), Want: post.want.Load(), Seen: post.seen.Load()},
			time.Duration(uint32(stamp)) << ageShift,
		}
		if uint32(stamp>>32) == (whom*sealFactor+index+1)*sealFactor && post.key.Load() == key {
			waits = append(waits, w)
		}
	}
	return waits
}
