package control

// This file runs a rank's one listener in a mesh. Every connection that arrives there opens a session or resumes one.
//
// The listener has two secrets. The mesh's is known to all ranks from the start, but it may have passed through a bootstrap that is
// not encrypted, so it serves only until the links are made. The rank's own travels only over those links.

import (
	"context"
	"encoding/json"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/wire"
)

// The order of the listener's secrets.
const (
	ownSecret = iota
	meshSecret
)

// An address lets its holder connect to a rank.
type address struct {
	Endpoint wire.Endpoint `json:"endpoint"`
	Secret   []byte        `json:"secret"`
	Host     string        `json:"host"`
	HostID   string        `json:"host_id,omitempty"`
}

// A request is the first frame of a connection.
type request struct {
	Rank int `json:"rank"`

	// These say what a new session is for.
	Link  *introduction `json:"link,omitempty"`
	Topic topic         `json:"topic,omitempty"` // of a query
	Step  *stepID       `json:"step,omitempty"`  // of a team
	// Service names the handler of any other session. It is empty for one that [Plane.Dial] opens.
	Service string `json:"service,omitempty"`

	Session    uint64 `json:"session"`
	Generation int    `json:"generation"`
	Resumes    bool   `json:"resumes,omitempty"` // the session must exist
	// CallsBack marks a call from the end that does not dial. It asks for a connection later than that of Generation.
	CallsBack bool `json:"calls_back,omitempty"`
}

// session returns the id of the request's session at the end that gets it.
func (r request) session() sessionID {
	return sessionID{peer: r.Rank, dials: r.CallsBack, number: r.Session}
}

// A reply answers a request.
type reply struct {
	Accepted bool          `json:"accepted"`
	Link     *introduction `json:"link,omitempty"`
}

// listening is the part of a mesh that takes connections.
type listening struct {
	own         address
	listener    *wire.Listener  // nil in a job of one rank
	serving     context.Context // ends when Close has told the neighbours
	stopServing context.CancelFunc
	callers     sync.WaitGroup
	connected   atomic.Bool           // all ranks have all their links
	plane       atomic.Pointer[Plane] // takes the sessions that are not links; a bootstrap has none
}

// listen takes connections on the socket until Close, and then closes it.
func (m *Mesh) listen(socket *net.TCPListener, endpoint wire.Endpoint, shared []byte) {
	secret := wire.NewSecret()
	m.own = address{endpoint, secret[:], errmsg.Host(), env.HostID.Get()}
	m.listener = wire.NewListener(socket, [][]byte{ownSecret: secret[:], meshSecret: shared}...)
	m.callers.Go(func() {
		defer socket.Close()
		defer m.listener.Close()
		for {
			select {
			case a := <-m.listener.Arrivals():
				m.callers.Go(func() { m.serve(a) })
			case <-m.serving.Done():
				return
			}
		}
	})
}

// Starved is [wire.Listener.Starved] for the calls of other ranks. The job must have more than one.
func (m *Mesh) Starved(limit time.Duration) error { return m.listener.Starved(limit) }

func (m *Mesh) serve(a wire.Arrival) {
	var r request
	switch p := m.plane.Load(); {
	case json.Unmarshal(a.Hello, &r) != nil || r.Rank < 0 || r.Rank >= m.size || r.Rank == m.rank:
		a.Conn.Close()
	case a.Secret == meshSecret:
		m.acceptLink(a.Conn, r)
	case r.Resumes || p == nil:
		admit(a.Conn, r, m.sessions.find(r.session()), nil)
	default:
		p.serve(a.Conn, r)
	}
}

// admit answers a request, and gives the connection to its session. It refuses if that is nil.
func admit(raw *wire.Conn, r request, s *session, link *introduction) {
	_ = raw.SendJSON(reply{Accepted: s != nil, Link: link}) // a broken connection shows itself again
	switch {
	case s == nil:
		raw.Close()
	case r.CallsBack:
		raw.Close()
		s.doubt(r.Generation)
	default:
		s.attach(raw, r.Generation)
	}
}
