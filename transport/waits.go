package transport

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/layout"
)

const (
	// waitMemory is how long a wait counts after its last post. A kernel does not say when one ends, and may
	// be silent for a while on a GPU or a core that it shares.
	waitMemory = 500 * time.Millisecond
	// stuckAfter keeps a rank that works, in many short waits, from passing blame on to its peers.
	stuckAfter = 100 * time.Millisecond
	// maxPeersTold bounds the peers that a rank names as holding it up.
	maxPeersTold = 8
)

// longWaits follows the waits that a rank's kernels post on the host page.
type longWaits map[waitKey]sighting

type waitKey struct {
	wait        layout.Wait
	peer, index int
}

type sighting struct {
	layout.LongWait
	at time.Time
}

func (l longWaits) update(posts []layout.LongWait) {
	now := time.Now()
	for _, post := range posts {
		key := waitKey{post.Wait, post.Peer, post.Index}
		if known := l[key]; known.at != now || post.Age > known.Age {
			l[key] = sighting{post, now}
		}
	}
	maps.DeleteFunc(l, func(_ waitKey, s sighting) bool { return now.Sub(s.at) > waitMemory })
}

// list returns the waits, the longest first.
func (l longWaits) list() []layout.LongWait {
	waits := make([]layout.LongWait, 0, len(l))
	for _, s := range l {
		waits = append(waits, s.LongWait)
	}
	slices.SortFunc(waits, func(a, b layout.LongWait) int { return cmp.Compare(b.Age, a.Age) })
	return waits
}

// holdUps returns the peers that keep a rank's kernels waiting: that of a wait that has timed out, if there
// is one, and then those of the longest.
func holdUps(fault *layout.Fault, waits []layout.LongWait) (told []control.Wait) {
	if fault != nil && fault.Code == layout.Timeout {
		told = append(told, control.Wait{Peer: fault.Peer, Text: fault.Error()})
	}
	for _, w := range waits {
		if w.Age < stuckAfter || len(told) == maxPeersTold {
			break
		}
		if !slices.ContainsFunc(told, func(other control.Wait) bool { return other.Peer == w.Peer }) {
			told = append(told, control.Wait{Peer: w.Peer, Text: "a kernel has been " + w.String(), Age: w.Age})
		}
	}
	return told
}
