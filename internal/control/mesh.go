package control

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// MaxSize is the largest number of ranks.
const MaxSize = 1 << 20

const (
	// flushLimit bounds how long Close writes. Only a neighbour that has stopped reading, with much data due, makes it
	// wait that long. The limit is generous because a neighbour that misses the closing notice takes this rank for
	// dead.
	flushLimit = 10 * time.Second
	// disconnectLimit bounds how long Close then waits for the neighbours to close their ends.
	disconnectLimit = time.Second
)

// ErrClosed is the error of a call that is pending at, or made after, Close.
var ErrClosed = errors.New("this rank has closed its connections")

// A Mesh is one rank's links to its neighbours. Its methods may be called from any goroutine.
//
// The neighbours of rank r are the ranks r ± 2^k, modulo the size. Those are the links that Bruck's all-gather needs.
// They stay connected when any one rank dies, so the news of a fault reaches all survivors. No rank is special.
type Mesh struct {
	rank, size int
	timeout    time.Duration
	parent     *Mesh // see MeshConfig
	listening
	sessions sessions

	turn      chan struct{} // held during a collective
	changed   chan struct{} // wakes the one goroutine that connects or gathers
	failed    chan struct{} // closed once fault is set and the neighbours have been told
	departed  chan struct{} // closed once departure is set
	allAlive  chan struct{} // closed once all ranks have answered the liveness check
	closing   chan struct{}
	linked    chan struct{} // closed once this rank has all its links, or has given up
	leaveOnce sync.Once
	patience  context.Context // see Hurry
	hurry     context.CancelFunc
	satOut    atomic.Bool // Close has waited for an outage
	running   sync.WaitGroup

	mu            sync.Mutex
	links         map[int]*link
	completed     uint64 // collectives finished here, and so the number of the next one
	waiting       *wait  // what the pending collective waits for
	fault         *Fault
	departure     *departure
	livenessRound int                 // 0 until a liveness check begins
	explainLate   func(*Fault) *Fault // see setExplainers
	explainSilent func(*Fault) *Fault
	late          bool // a probe has found this rank late
	closed        bool
}

func newMesh(rank, size int, timeout time.Duration) *Mesh {
	patience, hurry := context.WithCancel(context.Background())
	serving, stopServing := context.WithCancel(context.Background())
	return &Mesh{
		patience: patience, hurry: hurry,
		listening: listening{serving: serving, stopServing: stopServing},
		sessions:  sessions{byID: map[sessionID]*session{}},
		rank:      rank, size: size, timeout: timeout,
		turn:     make(chan struct{}, 1),
		changed:  make(chan struct{}, 1),
		failed:   make(chan struct{}),
		departed: make(chan struct{}),
		allAlive: make(chan struct{}),
		closing:  make(chan struct{}),
		linked:   make(chan struct{}),
		links:    map[int]*link{},

		explainLate:   func(f *Fault) *Fault { return f },
		explainSilent: func(f *Fault) *Fault { return f },
	}
}

// SingleMesh returns the mesh of a job of one rank, which has no socket and no goroutine.
func SingleMesh() *Mesh { return newMesh(0, 1, 0) }

// Rank returns this rank's number.
func (m *Mesh) Rank() int { return m.rank }

// Size returns the number of ranks.
func (m *Mesh) Size() int { return m.size }

// neighbours returns the ranks to which rank is connected, ascending.
func neighbours(rank, size int) []int {
	var peers []int
	for hop := 1; hop < size; hop *= 2 {
		peers = append(peers, (rank+hop)%size, (rank-hop+size)%size)
	}
	slices.Sort(peers)
	return slices.Compact(peers)
}

// Dialed returns the neighbours that a rank dials; the others dial it. Every rank is dialed by the one before it, so a
// rank that dies early is found by a refused connection and not by a deadline. In a job of two, each rank is before the
// other: rank 0's connection becomes the link, and rank 1's is left unanswered.
func Dialed(rank, size int) []int {
	ahead := func(from, to int) bool {
		hop := (to - from + size) % size
		return hop&(hop-1) == 0
	}
	return slices.DeleteFunc(neighbours(rank, size), func(peer int) bool {
		return !ahead(rank, peer) || ahead(peer, rank) && peer < rank && size > 2
	})
}

func (m *Mesh) wake() {
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// Close leaves the job in good order: it is no fault, and the collectives that this rank has finished
// still finish on the others. It returns in bounded time, and may be called again. Unless the job has failed, it sits out an
// outage until the neighbour would count as lost, if that neighbour still needs something: see mustArrive.
func (m *Mesh) Close() {
	m.leave()
	m.stopServing()
	m.callers.Wait()
	m.sessions.close()
}

// leave ends the links. The listener goes on answering.
func (m *Mesh) leave() {
	m.leaveOnce.Do(func() {
		m.mu.Lock()
		m.closed = true
		message := encodeNotice(notice{Closing: true, Departure: m.ownDeparture()})
		writes := m.broadcast(message)
		m.mu.Unlock()
		close(m.closing)
		awaitWrites(writes, flushLimit)

		// A neighbour closes its end when it has read the notice, and so everything that came before it.
		m.mu.Lock()
		for _, l := range m.links {
			var untilLost time.Duration
			if m.fault == nil && !l.gone {
				untilLost = m.timeout - l.silence
			}
			m.running.Go(func() { m.awaitHangUp(l.conn, untilLost) })
		}
		m.mu.Unlock()
		m.running.Wait()
	})
}

// awaitHangUp ends a link after disconnectLimit, or later if an outage holds its last frames back.
func (m *Mesh) awaitHangUp(conn *session, longest time.Duration) {
	for waited := disconnectLimit; ; waited += disconnectLimit {
		select {
		case <-conn.life.Done():
			return
		case <-time.After(disconnectLimit):
		}
		if waited >= longest || m.patience.Err() != nil || !conn.isCutOff(m.mustArrive) {
			conn.end(os.ErrDeadlineExceeded)
			return
		}
		m.satOut.Store(true)
	}
}

// mustArrive reports whether a message is worth sitting out an outage. A neighbour that misses the farewell takes this rank for
// dead, which fails a transport. A bootstrap has no use once a rank has left, so it waits only until its part of the last
// all-gather has arrived. A neighbour that is still in that all-gather after the outage may then fail.
func (m *Mesh) mustArrive(message []byte) bool {
	return m.plane.Load() != nil || len(message) > 0 && message[0] == kindBatch
}

// Hurry keeps Close, now or later, from sitting out an outage. So does a fault that this rank declares or hears of.
func (m *Mesh) Hurry() { m.hurry() }

// Patience returns a context that ends with Hurry.
func (m *Mesh) Patience() context.Context { return m.patience }

// SatOutAnOutage reports whether Close has had to wait for one.
func (m *Mesh) SatOutAnOutage() bool { return m.satOut.Load() }

// broadcast queues a message on every link, and returns what awaitWrites takes. The caller holds mu.
func (m *Mesh) broadcast(message []byte) (writes []<-chan struct{}) {
	for _, l := range m.links {
		if m.send(l, message); l.flushed != nil {
			writes = append(writes, l.flushed)
		}
	}
	return writes
}

// awaitWrites waits, for a limited time, until the operating system has taken the messages of a broadcast.
func awaitWrites(writes []<-chan struct{}, limit time.Duration) {
	expired := time.After(limit)
	for _, flushed := range writes {
		select {
		case <-flushed:
		case <-expired:
			return
		}
	}
}
