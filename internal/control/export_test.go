package control

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/wire"
)

// The tests that need package bootstrap stand outside this package, because bootstrap imports it.

const MaxValue = maxValue

// DialItselfAs connects to this rank's listener and claims to be the given rank. A nil secret means the right one.
func (p *Plane) DialItselfAs(ctx context.Context, rank int, secret []byte) error {
	var own address
	if err := json.Unmarshal(p.addresses[p.Rank()], &own); err != nil {
		return err
	}
	if secret == nil {
		secret = own.Secret
	}
	conn, err := wire.Dial(ctx, own.Endpoint.Strings(), secret, request{Rank: rank}, &reply{})
	if err == nil {
		conn.Close()
	}
	return err
}

// editAddress changes what this rank knows of another. No call may be under way.
func (p *Plane) editAddress(rank int, edit func(*address)) {
	a, _ := p.addressOf(rank)
	edit(&a)
	p.addresses[rank], _ = json.Marshal(a)
}

// PlaceRank makes this rank believe that a rank is on the given host.
func (p *Plane) PlaceRank(rank int, host string) {
	p.editAddress(rank, func(a *address) { a.Host = host })
}

// Reroute makes this rank call another at the given endpoint.
func (p *Plane) Reroute(rank int, to wire.Endpoint) {
	p.editAddress(rank, func(a *address) { a.Endpoint = to })
}

func (p *Plane) ExplainSilence(f *Fault) *Fault { return p.explainSilence(f) }

// Freeze stops the rank's mesh, and its answers about its status, for the rest of the test.
func (p *Plane) Freeze(t *testing.T) { freeze(t, p.Mesh) }

// ResetConnections resets each of the rank's connections with the given probability.
func (p *Plane) ResetConnections(random *rand.Rand, probability float64) (reset int) {
	p.sessions.mu.Lock()
	defer p.sessions.mu.Unlock()
	for _, s := range p.sessions.byID {
		s.mu.Lock()
		if s.raw != nil && random.Float64() < probability {
			s.raw.Drop()
			reset++
		}
		s.mu.Unlock()
	}
	return reset
}

// StallConnections makes the rank's connections deliver nothing more to it, and report no error.
func (m *Mesh) StallConnections() {
	m.sessions.mu.Lock()
	defer m.sessions.mu.Unlock()
	for _, s := range m.sessions.byID {
		s.mu.Lock()
		if s.raw != nil {
			_ = s.raw.Control(func(fd uintptr) {
				dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
				_ = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &dropAll})
			})
		}
		s.mu.Unlock()
	}
}

// DirectSessions counts the rank's sessions that are not links.
func (p *Plane) DirectSessions() int {
	p.sessions.mu.Lock()
	defer p.sessions.mu.Unlock()
	return len(p.sessions.byID) - len(p.links)
}

// Gatherings counts the steps of teams of which the rank keeps a record.
func (p *Plane) Gatherings() int {
	p.gatherings.mu.Lock()
	defer p.gatherings.mu.Unlock()
	return len(p.gatherings.byStep)
}

// TeamWaits returns the waits of the rank's team calls.
func (p *Plane) TeamWaits() []Wait { return p.gatherings.waits() }

// Kill ends the rank's links as a signal would.
func (p *Plane) Kill() { kill(p.Mesh) }
