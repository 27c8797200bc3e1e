package control

// This file opens and serves a plane's direct sessions, which any two ranks of the job can have: queries (see query.go), the
// steps of teams (see tree.go), and the pair connections over which two ranks set up a network link.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/wire"
)

// A pairHandler is what [Plane.Accept] has set up.
type pairHandler struct {
	ctx     context.Context
	timeout time.Duration
	serve   func(context.Context, *PairConn)
	running sync.WaitGroup
}

// shareAddresses lets every rank call every other. It is collective.
func (p *Plane) shareAddresses(ctx context.Context) error {
	p.plane.Store(p)
	mine, err := json.Marshal(p.own)
	if p.addresses, err = p.AllGather(ctx, "share addresses", mine, err); err != nil {
		return err
	}
	close(p.joined)
	return nil
}

func (p *Plane) addressOf(rank int) (a address, err error) {
	if err := json.Unmarshal(p.addresses[rank], &a); err != nil {
		return a, fmt.Errorf("cannot read rank %d's address: %w", rank, err)
	}
	return a, nil
}

// serve takes a request for a new session, or the repetition of one whose answer was lost.
func (p *Plane) serve(raw *wire.Conn, r request) {
	select {
	case <-p.joined:
	case <-p.serving.Done():
		raw.Close()
		return
	}
	var h *pairHandler
	if r.Step == nil && r.Topic == "" {
		if h = p.enterHandler(r.Service); h != nil {
			defer h.running.Done()
		}
	}
	s, isNew := p.sessions.find(r.session()), false
	if from, err := p.addressOf(r.Rank); err == nil && (r.Step != nil || r.Topic != "" || h != nil) {
		s, isNew = p.session(r.session(), from)
	}
	if admit(raw, r, s, nil); !isNew {
		return
	}
	defer s.Close()
	run := func(ctx context.Context, timeout time.Duration, serve func(context.Context, *PairConn)) {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		conn := NewPairConn(ctx, s, p.Rank(), r.Rank)
		defer conn.Close()
		serve(ctx, conn)
	}
	switch {
	case r.Step != nil:
		p.serveChild(s, r.Rank, *r.Step)
	case r.Topic != "":
		run(p.serving, longestQuery*p.timeout, func(ctx context.Context, conn *PairConn) { p.answer(ctx, conn, r.Topic) })
	default:
		run(h.ctx, h.timeout, h.serve)
	}
}

// enterHandler returns a service's handler with one more connection counted as running, or nil if there is none.
func (p *Plane) enterHandler(service string) *pairHandler {
	p.handlerMu.Lock()
	defer p.handlerMu.Unlock()
	h := p.handlers[service]
	if h == nil || h.ctx.Err() != nil {
		return nil
	}
	h.running.Add(1)
	return h
}

// Accept calls serve, on a goroutine of its own, for each connection that another rank makes with [Plane.Dial]. The connection
// and the context given to serve end after the timeout, with ctx, or at Close. A control plane has one such handler at a time.
//
// The function stop refuses further connections, ends the open ones, and waits for serve to return. It may be called again.
func (p *Plane) Accept(ctx context.Context, timeout time.Duration, serve func(context.Context, *PairConn)) (stop func()) {
	return p.Serve(ctx, "", timeout, serve)
}

// Serve is [Plane.Accept] for the connections of [Plane.CallService]. Each service has a handler of its own.
func (p *Plane) Serve(ctx context.Context, service string, timeout time.Duration, serve func(context.Context, *PairConn)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	unwatch := context.AfterFunc(p.serving, cancel)
	h := &pairHandler{ctx: ctx, timeout: timeout, serve: serve}
	p.setHandler(service, h)
	return sync.OnceFunc(func() {
		p.setHandler(service, nil)
		unwatch()
		cancel()
		h.running.Wait()
	})
}

func (p *Plane) setHandler(service string, h *pairHandler) {
	p.handlerMu.Lock()
	defer p.handlerMu.Unlock()
	if p.handlers[service] = h; h == nil {
		delete(p.handlers, service)
	}
}

// Dial connects to the handler that a peer has given to [Plane.Accept]. The connection ends with ctx. If the peer is this
// rank, no handler runs: see [NewPairConn].
func (p *Plane) Dial(ctx context.Context, peer int) (*PairConn, error) {
	if peer == p.Rank() {
		return NewPairConn(ctx, nil, peer, peer), nil
	}
	return p.dialDirect(ctx, peer, request{})
}

// CallService connects to the handler that another rank has given to [Plane.Serve]. The connection ends with ctx.
func (p *Plane) CallService(ctx context.Context, peer int, service string) (*PairConn, error) {
	return p.dialDirect(ctx, peer, request{Service: service})
}

func (p *Plane) dialDirect(ctx context.Context, peer int, hello request) (*PairConn, error) {
	conn, err := p.dial(ctx, peer, hello)
	if err != nil {
		return nil, err
	}
	return NewPairConn(ctx, conn, p.Rank(), peer), nil
}

func (p *Plane) dial(ctx context.Context, peer int, hello request) (*session, error) {
	s, err := p.open(ctx, peer, hello)
	switch {
	case err == nil:
		return s, nil
	case errors.Is(err, errNotAccepting), errors.Is(err, ErrClosed):
		return nil, fmt.Errorf("cannot call rank %d: %w", peer, err)
	}
	return nil, fmt.Errorf("cannot call rank %d: %w; if it is alive, look for a firewall, or set MULTIPEER_SOCKET_IFNAME", peer, err)
}

// open starts a session with a peer. It outlasts an outage, for as long as ctx and the timeout allow.
func (p *Plane) open(ctx context.Context, peer int, hello request) (*session, error) {
	to, err := p.addressOf(peer)
	if err != nil {
		return nil, err
	}
	id := sessionID{peer: peer, dials: true, number: p.opened.Add(1)}
	s, _ := p.session(id, to)
	if s == nil { // a caller may still want to know whether the peer is gone
		r := &route{sessionID: id, mesh: p.Mesh, to: to}
		if _, err := r.call(ctx, netip.Addr{}, request{Resumes: true}); !errors.Is(err, errNotAccepting) {
			return nil, err // never nil, since the peer knows no such session
		}
		return nil, ErrClosed
	}
	return s, s.open(ctx, hello)
}
