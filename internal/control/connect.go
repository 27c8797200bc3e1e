package control

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/wire"
)

const (
	connectStep = "connect"
	// connectGrace is how long a rank goes on connecting after a fault, to tell the neighbours that are still on their way.
	// They would blame it if they found it gone. It does not wait for the rank at fault.
	connectGrace = time.Second
)

// MeshConfig is what a rank must know to join a mesh.
type MeshConfig struct {
	Rank, Size int
	Listener   *net.TCPListener      // where this rank is dialed; the mesh closes it
	Endpoint   wire.Endpoint         // of Listener
	Peers      map[int]wire.Endpoint // the listeners of the ranks in Dialed(Rank, Size)
	Secret     []byte                // of this mesh alone
	Timeout    time.Duration         // the silence after which a neighbour is lost
	// parent is the mesh of the same ranks over which they have exchanged their addresses, or nil. A failure can end
	// that all-gather on some ranks only, which then never connect. The parent's fault says who is to blame.
	parent *Mesh
}

// An introduction is what each end of a new link says of itself.
type introduction struct {
	address
	Rank    int           `json:"rank"`
	To      int           `json:"to"`
	Timeout time.Duration `json:"timeout"`
}

func (m *Mesh) introduction(to int) *introduction {
	return &introduction{address: m.own, Rank: m.rank, To: to, Timeout: m.timeout}
}

// ConnectMesh joins a mesh. When it succeeds, all ranks have all their links. When it fails, it has closed c.Listener, so that
// the other ranks do not wait for this one.
func ConnectMesh(ctx context.Context, c MeshConfig) (*Mesh, error) {
	m := newMesh(c.Rank, c.Size, c.Timeout)
	m.parent = c.parent
	m.listen(c.Listener, c.Endpoint, c.Secret)
	err := m.makeLinks(ctx, c)
	close(m.linked)
	if err == nil {
		// The heartbeats must suit the neighbour with the shortest timeout.
		shortest := m.timeout
		for _, l := range m.links {
			shortest = min(shortest, l.peer.Timeout)
		}
		m.running.Go(func() { m.sendHeartbeats(tickOf(shortest)) })
		_, err = m.AllGather(ctx, connectStep, nil)
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	m.connected.Store(true)
	return m, nil
}

// makeLinks dials and accepts until this rank has a link to each neighbour, or the job has failed.
func (m *Mesh) makeLinks(ctx context.Context, c MeshConfig) error {
	var dialing sync.WaitGroup
	defer dialing.Wait()
	dialCtx, stopDialing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopDialing()
	dialed := Dialed(m.rank, m.size)
	unreachable := make(chan *Fault, len(dialed))
	for _, peer := range dialed {
		dialing.Go(func() { m.dial(dialCtx, peer, c, unreachable) })
	}

	var parentFailed <-chan struct{}
	if m.parent != nil {
		parentFailed = m.parent.Done()
	}
	var graceOver <-chan time.Time
	for expired, failed := ctx.Done(), m.Done(); ; {
		m.mu.Lock()
		missing := m.unconnected()
		m.mu.Unlock()
		switch {
		case len(missing) == 0:
			return nil
		case failed == nil && slices.Equal(missing, []int{m.fault.Rank}):
			return m.Err()
		}
		select {
		case <-m.changed:
		case f := <-unreachable:
			m.fail(f)
		case <-expired:
			expired = nil
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				m.blameUnconnected(missing[0])
			} else {
				_ = m.giveUp(ctx, connectStep)
			}
		case <-parentFailed:
			m.declare(m.parent.fault) // the parent has told all ranks already
			return m.awaitEnd()
		case <-failed:
			failed, graceOver = nil, time.After(connectGrace)
		case <-graceOver:
			return m.Err()
		}
	}
}

// dial links a neighbour. If it cannot, it gives the news of another cause the time to arrive, and then sends a fault
// that blames the neighbour.
func (m *Mesh) dial(ctx context.Context, peer int, c MeshConfig, unreachable chan<- *Fault) {
	s, _ := m.session(sessionID{peer: peer, dials: true}, address{Endpoint: c.Peers[peer], Secret: c.Secret})
	err := s.open(ctx, request{Link: m.introduction(peer)})
	if err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.addLink(*s.route.greeted, s)
		return
	}
	if lacksDescriptors(err) {
		unreachable <- m.ownFault(noDescriptors(err).Error(), err)
		return
	}
	select {
	case <-ctx.Done():
	case <-time.After(linkGrace):
		unreachable <- &Fault{Rank: peer, Reason: fmt.Sprintf(
			"cannot be reached from rank %d: %v; if it is alive, set MULTIPEER_SOCKET_IFNAME to a network that all ranks share", m.rank, err)}
	}
}

// acceptLink takes a request for a link, or the repetition of one whose answer was lost.
func (m *Mesh) acceptLink(raw *wire.Conn, r request) {
	if m.size == 2 && m.rank == 0 { // see Dialed
		<-m.linked
		raw.Close()
		return
	}
	// An address that several hosts have, such as a container bridge's, can lead to the wrong rank.
	if r.Link == nil || r.Link.To != m.rank || r.Link.Rank != r.Rank || !slices.Contains(Dialed(r.Rank, m.size), m.rank) || m.connected.Load() {
		raw.Close()
		return
	}
	id := sessionID{peer: r.Rank}
	m.mu.Lock()
	if m.links[r.Rank] == nil && !m.closed {
		s, _ := m.session(id, r.Link.address)
		m.addLink(*r.Link, s)
	}
	l := m.links[r.Rank]
	m.mu.Unlock()
	// The answer holds this rank's own secret, so only the process that has the link may ask again.
	if l == nil || subtle.ConstantTimeCompare(l.peer.Secret, r.Link.Secret) != 1 {
		raw.Close()
		return
	}
	admit(raw, r, m.sessions.find(id), m.introduction(r.Rank))
}

// unconnected returns the neighbours that have no link yet. The caller holds mu.
func (m *Mesh) unconnected() []int {
	return slices.DeleteFunc(neighbours(m.rank, m.size), func(peer int) bool { return m.links[peer] != nil })
}

// blameUnconnected fails the job because a neighbour has no link by the deadline. It asks the parent first, since a
// frozen rank may be holding that neighbour up in the parent's all-gather.
func (m *Mesh) blameUnconnected(peer int) {
	if m.parent != nil {
		m.parent.checkLiveness()
		m.adoptParentFault()
	}
	m.fail(&Fault{Rank: peer, Late: true, Reason: fmt.Sprintf(
		"had no connection with rank %d by the deadline; if it is alive, look for a firewall, or set MULTIPEER_SOCKET_IFNAME", m.rank)})
}

// adoptParentFault makes the parent's fault this mesh's, if the parent has one or gets one soon.
func (m *Mesh) adoptParentFault() {
	if m.parent == nil {
		return
	}
	select {
	case <-m.parent.Done():
		m.fail(m.parent.fault)
	case <-m.failed:
	case <-m.closing:
	case <-time.After(linkGrace):
	}
}
