// Package tcp is the [subtransport.Pooled] network of the transport tcp. Package socket describes it, and has its
// options.
package tcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/socket"
	"github.com/multipeer/multipeer/topology"
)

// A network is one rank's use of tcp in one transport.
type network struct {
	job      *subtransport.Job
	ranks    int
	options  socket.Options
	record   *subtransport.Record[struct{}]
	hasPeers atomic.Bool
	grown    atomic.Bool // it has added to the pool
	proxy    *proxy
	queues   *queue.Shared
	listener *flow.Listener
	lastKey  atomic.Uint32

	life    context.Context // ends at Leave
	end     context.CancelFunc
	dialing sync.WaitGroup
	leave   func()
	close   func() error

	helperMu  sync.Mutex
	viaHelper *staging // nil until the first window on a GPU

	mu    sync.Mutex
	peers map[int]*peer // those that have been joined, or have called

	// Only the proxy's goroutine touches the rest.
	pool     *pool
	staging  *staging // viaHelper, once the proxy knows of it
	regions  regions
	spaces   map[uint32]*space
	sessions map[int]*session // by peer, from its first request or call on
	loopback *session         // the called end of the rank's connection to itself
	sink     *region          // takes what is sent to a closed space
	request  queue.Request    // the last that was taken from a ring
	leaving  bool
	wide     atomic.Int32 // its share of [proxy.wide]; any goroutine may add to it
}

// Open starts a rank's network in a job of so many ranks.
func Open(job *subtransport.Job, ranks int, o socket.Options) (*socket.Transport, subtransport.Pooled, error) {
	o, err := o.Among(job.Neighbours + 1)
	if err != nil {
		return nil, nil, err
	}
	n, err := newNetwork(job, ranks, o)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot start the tcp proxy: %w", err)
	}
	return (*socket.Transport)(n.record), n, nil
}

func newNetwork(job *subtransport.Job, ranks int, o socket.Options) (_ *network, err error) {
	n := &network{
		job: job, ranks: ranks, options: o, record: subtransport.NewRecord[struct{}](topology.TCP),
		peers: map[int]*peer{}, regions: regions{}, spaces: map[uint32]*space{}, sessions: map[int]*session{},
	}
	n.lastKey.Store(rand.Uint32()) // so that a key of another rank is not valid here by chance
	if n.queues, err = queue.NewShared(job.Device, job.Shape, ranks, queue.Pinned); err != nil {
		return nil, err
	}
	slots := n.newRegion(n.queues.Slots, private)
	n.regions[slots.key] = slots
	n.queues.OfferEveryAtomic()
	if err = n.queues.Describe(slots.key, layout.Promises{KeepsOrder: true, ShowsResults: true}); err == nil {
		n.proxy, err = acquireProxy(max(o.Threads, 0), job.Spin)
	}
	if err != nil {
		return nil, errors.Join(err, n.queues.Free())
	}
	n.life, n.end = context.WithCancel(context.Background())
	n.leave, n.close = sync.OnceFunc(n.sayBye), sync.OnceValue(n.release)
	n.listener, err = flow.Listen(job.Addrs, n.admit, func(c caller) int { return n.flowsFor(c.Rank) })
	n.proxy.do(func() { n.proxy.add(n) })
	if err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (n *network) Add(peer int) {
	n.record.Add(peer, struct{}{})
	n.hasPeers.Store(true)
}

func (*network) Executors(int) [2]topology.Executor {
	return [2]topology.Executor{{Kind: topology.ExecutorProxy}, {Kind: topology.ExecutorProxy}}
}

func (*network) Region(peer int, local subtransport.Registration, remote json.RawMessage) (region layout.Region, err error) {
	if local != nil {
		region.Keys[0].Local = local.(registration).region.key
	}
	if len(remote) == 0 {
		return region, nil
	}
	var theirs regionName
	if err := json.Unmarshal(remote, &theirs); err != nil {
		return layout.Region{}, fmt.Errorf("cannot read rank %d's key to a window: %w", peer, err)
	}
	region.Remote, region.Keys[0].Remote = theirs.Address, theirs.Key
	return region, nil
}

// allSessions yields the network's sessions. Only the proxy's goroutine may call it.
func (n *network) allSessions(yield func(*session) bool) {
	for _, s := range n.sessions {
		if !yield(s) {
			return
		}
	}
	if n.loopback != nil {
		yield(n.loopback)
	}
}

// Drain puts a probe behind the requests of each queue pair, so later requests do not prolong it.
func (n *network) Drain(ctx context.Context, chosen func(peer int) bool) (err error) {
	unanswered := map[int]*int{}
	n.proxy.do(func() {
		n.takeRequests()
		for peer, s := range n.sessions {
			if chosen(peer) {
				unanswered[peer] = s.probe()
			}
		}
	})
	n.proxy.until(func() bool {
		for peer, count := range unanswered {
			if *count == 0 {
				delete(unanswered, peer)
			} else if cause := context.Cause(ctx); cause != nil {
				err = fmt.Errorf("its data has not all reached rank %d: %w", peer, cause)
				return true
			} else {
				return false
			}
		}
		return true
	})
	return err
}

// AwaitRepairs implements [subtransport.Repairer].
func (n *network) AwaitRepairs(ctx context.Context) {
	n.proxy.do(func() {
		for _, s := range n.sessions {
			if s.conn != nil {
				s.queue(0).unflushed = true // which earns it a probe
			}
		}
	})
	_ = n.Drain(ctx, func(int) bool { return true }) // fails only with ctx
}

func (n *network) Leave() { n.leave() }

// sayBye sends opBye to every peer with a connection, and waits for them to hang up. Hanging up first could reset
// a connection, and lose answers that are still on their way.
func (n *network) sayBye() {
	n.end()
	deadline := time.Now().Add(min(n.job.Timeout/4, time.Second))
	var open []*session
	n.proxy.do(func() {
		n.leaving, open = true, slices.Collect(n.allSessions)
		for _, s := range open {
			s.wake()
		}
	})
	n.proxy.until(func() bool {
		for len(open) > 0 && (open[0].conn == nil || time.Now().After(deadline)) {
			open[0].end()
			open = open[1:]
		}
		return len(open) == 0
	})
	n.dialing.Wait()
}

func (n *network) Close() error { return n.close() }

func (n *network) release() (err error) {
	n.leave()
	if n.listener != nil {
		n.listener.Close()
	}
	var unused *pool
	n.proxy.do(func() { unused = n.proxy.remove(n) })
	n.proxy.release()
	if unused != nil {
		err = unused.free()
	}
	if n.viaHelper != nil {
		err = errors.Join(err, n.viaHelper.helper.Close())
	}
	return errors.Join(err, n.queues.Free())
}
