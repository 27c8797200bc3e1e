package jobtest

import (
	"context"
	"io"
	"math"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// Forever is the lifetime of a connection that is never spoilt.
const Forever = math.MaxInt64

// A BadNetwork carries connections, and spoils some after a number of bytes in one direction.
type BadNetwork struct {
	Swallows bool         // a spoilt connection falls silent, and is not reset
	Lifetime func() int64 // of the next direction of a connection; it is never called twice at once
	Spoilt   atomic.Int32

	mu sync.Mutex
}

// Lifetimes returns a Lifetime that gives these in turn, and then Forever.
func Lifetimes(list ...int64) func() int64 {
	return func() (next int64) {
		next, list = list[0], append(list[1:], Forever)
		return next
	}
}

// Carry returns a loopback address that leads to the target through the network, until the test ends.
func (n *BadNetwork) Carry(tb testing.TB, target string) netip.AddrPort {
	tb.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(tb, err)
	ctx := tb.Context()
	var running sync.WaitGroup
	tb.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	running.Go(func() {
		for near, err := listener.AcceptTCP(); err == nil; near, err = listener.AcceptTCP() {
			far, err := new(net.Dialer).DialContext(ctx, "tcp", target)
			if err != nil {
				_ = near.Close()
				continue
			}
			both := [2]*net.TCPConn{near, far.(*net.TCPConn)}
			context.AfterFunc(ctx, func() { reset(both) })
			for _, direction := range [][2]*net.TCPConn{both, {both[1], both[0]}} {
				n.mu.Lock()
				lifetime := n.Lifetime()
				n.mu.Unlock()
				running.Go(func() { n.forward(direction, lifetime) })
			}
		}
	})
	return netip.MustParseAddrPort(listener.Addr().String())
}

func (n *BadNetwork) forward(c [2]*net.TCPConn, lifetime int64) {
	from, to := struct{ io.Reader }{c[0]}, struct{ io.Writer }{c[1]} // which hides splice, and so its pipes
	if _, err := io.CopyN(to, from, lifetime); err == nil {
		if n.Spoilt.Add(1); n.Swallows {
			_, _ = io.Copy(io.Discard, from)
			return
		}
	}
	reset(c)
}

func reset(both [2]*net.TCPConn) {
	for _, c := range both {
		_ = c.SetLinger(0)
		_ = c.Close()
	}
}
