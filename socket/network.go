package socket

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/subtransport"
)

const (
	// threadSpin is the longest that a thread of the engine stays awake without work. Unlike a kernel, the
	// proxy can wake it, so it need only bridge the gaps within a transfer.
	threadSpin = 500 * time.Microsecond
	// lingering is how long the work on a window may go on after the window was given up.
	lingering = 5 * time.Second
)

// A network is the [subtransport.Network] of tcp.
type network struct {
	job      *subtransport.Job
	options  Options
	proxy    *proxy
	listener *flow.Listener
	lastKey  atomic.Uint32
	// farewell is when closing links stop waiting for their peers. They share it, as they close in turn.
	farewell func() time.Time
	close    func() error

	mu    sync.Mutex
	links map[uint64]*link // that may be called, by the key of their inbox
	peers map[int]bool
}

func newNetwork(job *subtransport.Job, o Options) (*network, error) {
	n := &network{job: job, options: o, links: map[uint64]*link{}, peers: map[int]bool{}}
	n.lastKey.Store(rand.Uint32()) // so that a key of another rank is not valid here by chance
	n.farewell = sync.OnceValue(func() time.Time { return time.Now().Add(min(job.Timeout/4, time.Second)) })
	n.close = sync.OnceValue(n.release)
	engine, err := flow.NewEngine(max(o.Threads, 0), min(job.Spin, threadSpin))
	if err != nil {
		return nil, err
	}
	var stage *stage
	if job.Device.Info().Kind != device.Host {
		if stage, err = newStage(job.Device, o); err != nil {
			engine.Close()
			return nil, err
		}
	}
	n.proxy = startProxy(engine, stage, job.Spin)
	if n.listener, err = flow.Listen(job.Addrs, n.admit); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

// admit is the listener's [flow.Admit].
func (n *network) admit(label uint64) (func(flow.Sockets, error), error) {
	n.mu.Lock()
	l := n.links[label]
	n.mu.Unlock()
	switch {
	case l == nil:
		return nil, fmt.Errorf("rank %d has closed its end", n.job.Rank)
	case !l.claim():
		return nil, flow.ErrDuplicate
	}
	return l.accept, nil
}

func (n *network) Close() error { return n.close() }

func (n *network) release() error {
	if n.listener != nil {
		n.listener.Close()
	}
	n.proxy.stop()
	if n.proxy.stage == nil {
		return nil
	}
	return n.proxy.stage.close()
}

func (n *network) newRegion(b queue.Buffer, owner *link, private bool) *region {
	return &region{Buffer: b, key: n.lastKey.Add(1), link: owner, private: private}
}

func (n *network) Register(b queue.Buffer) (subtransport.Registration, error) {
	r := n.newRegion(b, nil, false)
	n.proxy.do(func() { n.proxy.regions[r.key] = r })
	return registration{n.proxy, r}, nil
}

// A registration is a window's part.
type registration struct {
	proxy  *proxy
	region *region
}

func (r registration) Describe() json.RawMessage {
	text, _ := json.Marshal(r.region.name()) // two numbers
	return text
}

var errInUse = errors.New("a window was freed while data still moved to or from it")

// Close refuses new requests at once. Those under way have a while to end before their links are broken,
// and as long again for the GPU to finish its copies.
func (r registration) Close() (err error) {
	start := time.Now()
	r.proxy.until(func() bool {
		delete(r.proxy.regions, r.region.key)
		used := false
		for _, s := range r.proxy.sessions {
			if s.any(func(q *pair) bool { return q.uses(r.region) }) {
				if used = true; time.Since(start) > lingering {
					s.abort(errInUse)
				}
			}
		}
		if used && time.Since(start) > 2*lingering {
			err = errors.New("the GPU does not finish the tcp proxy's copies")
		}
		return !used || err != nil
	})
	return err
}
