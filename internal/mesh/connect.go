package mesh

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/blame"
	"github.com/multipeer/multipeer/internal/netaddr"
	"github.com/multipeer/multipeer/internal/wire"
)

const connectStep = "connect"

// Config is what a rank must know to join a mesh.
type Config struct {
	Rank, Size int
	Listener   *net.TCPListener         // where this rank is dialed; Connect closes it
	Peers      map[int]netaddr.Endpoint // the listeners of the ranks in Dialed(Rank, Size)
	Secret     []byte                   // of this mesh alone
	Timeout    time.Duration            // the silence after which a neighbour is lost
}

// An introduction is the first frame from each end of a link.
type introduction struct {
	Rank    int           `json:"rank"`
	To      int           `json:"to"`
	Host    string        `json:"host"`
	Timeout time.Duration `json:"timeout"`
}

func (m *Mesh) introduction(to int) introduction {
	return introduction{Rank: m.rank, To: to, Host: blame.Host(), Timeout: m.timeout}
}

// Connect joins a mesh. When it succeeds, all ranks have all their links.
func Connect(ctx context.Context, c Config) (*Mesh, error) {
	m := newMesh(c.Rank, c.Size, c.Timeout)
	err := m.link(ctx, c)
	if err == nil {
		// Beat often enough for the least patient neighbour.
		shortest := m.timeout
		for _, l := range m.links {
			shortest = min(shortest, l.peer.Timeout)
		}
		m.running.Go(func() { m.beat(max(shortest/beatsPerTimeout, time.Millisecond)) })
		_, err = m.AllGather(ctx, connectStep, nil)
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// link makes this rank's links.
func (m *Mesh) link(ctx context.Context, c Config) error {
	defer c.Listener.Close()
	gate := wire.OpenGate(c.Listener, c.Secret)
	defer gate.Close()

	var dialing sync.WaitGroup
	defer dialing.Wait()
	dialCtx, stopDialing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopDialing()
	for _, peer := range Dialed(m.rank, m.size) {
		dialing.Go(func() { m.dial(dialCtx, peer, c) })
	}

	// After a verdict the rank goes on linking for a moment, to tell the neighbours that are still on
	// their way. They would blame it if they found it gone.
	var lingered <-chan time.Time
	for expired, failed := ctx.Done(), m.Done(); ; {
		m.mu.Lock()
		missing := m.unconnected()
		m.mu.Unlock()
		if len(missing) == 0 {
			return nil
		}
		select {
		case <-m.changed:
		case a := <-gate.Arrivals():
			m.welcome(a, missing)
		case <-expired:
			expired = nil
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				m.fail(m.neverConnected(missing[0]))
			} else {
				_ = m.giveUp(ctx, connectStep)
			}
		case <-failed:
			failed, lingered = nil, time.After(grace)
		case <-lingered:
			return m.Err()
		}
	}
}

func (m *Mesh) dial(ctx context.Context, peer int, c Config) {
	var answer introduction
	conn, err := wire.Dial(ctx, c.Peers[peer].Strings(), c.Secret, m.introduction(peer), &answer)
	if err != nil {
		m.failAfter(grace, &Fault{Rank: peer, Reason: fmt.Sprintf(
			"cannot be reached from rank %d: %v; if it is alive, set MULTIPEER_SOCKET_IFNAME to a network that all ranks share", m.rank, err)})
		return
	}
	answer.Rank = peer
	m.attach(answer, conn)
}

func (m *Mesh) welcome(a wire.Arrival, missing []int) {
	// An address that several hosts have, such as a container bridge's, can lead to the wrong rank.
	var peer introduction
	if json.Unmarshal(a.Hello, &peer) != nil || peer.To != m.rank || !slices.Contains(missing, peer.Rank) ||
		a.Conn.SendJSON(m.introduction(peer.Rank)) != nil {
		a.Conn.Close()
		return
	}
	m.attach(peer, a.Conn)
}

// unconnected returns the neighbours that have no link yet. The caller holds mu.
func (m *Mesh) unconnected() []int {
	return slices.DeleteFunc(Neighbours(m.rank, m.size), func(peer int) bool { return m.links[peer] != nil })
}

func (m *Mesh) neverConnected(peer int) *Fault {
	return &Fault{Rank: peer, Late: true, Reason: fmt.Sprintf(
		"had no connection with rank %d by the deadline; if it is alive, look for a firewall, or set MULTIPEER_SOCKET_IFNAME", m.rank)}
}
