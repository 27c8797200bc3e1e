package tcp

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/internal/testkit/devicetest"
	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/wire"
	"github.com/multipeer/multipeer/socket"
)

// dialThrough makes an end dial its peer through a network.
func (e *end) dialThrough(n *jobtest.BadNetwork) {
	e.network.mu.Lock()
	defer e.network.mu.Unlock()
	endpoint := &e.network.peers[e.peer.number()].address.Endpoint
	*endpoint = wire.Endpoint{Addrs: []netip.Addr{wire.Loopback}, Port: n.Carry(e, endpoint.Strings()[0]).Port()}
}

const (
	trafficBytes = 512 << 10
	// A window has a part to put from, one that the peer puts to, one to get to, and then a result and a counter.
	putTo, getTo, resultAt, counterAt = trafficBytes, 2 * trafficBytes, 3 * trafficBytes, 3*trafficBytes + wordBytes
)

// traffic puts, gets back, adds and signals until enough returns true, and checks each result.
func (e *end) traffic(seed uint64, enough func(round uint64) bool) {
	random := rand.New(rand.NewPCG(seed, uint64(e.number())))
	source := noise(0, 2*trafficBytes)
	for round := uint64(0); round == 0 || !enough(round); round++ {
		size := int(math.Pow(trafficBytes, random.Float64()))
		data, got := source[random.IntN(trafficBytes):][:size], make([]byte, size)
		add := e.request(queue.FetchAdd, resultAt, counterAt, wordBytes)
		add.Operand = 1
		written := e.window.Write(0, data)
		if !assert.Zero(e, e.try(0, e.request(queue.Write, 0, putTo, size), add), e.reported()) ||
			!assert.Zero(e, e.try(0, e.signal(1, round), e.request(queue.Read, getTo, putTo, size)), e.reported()) {
			return
		}
		var result [wordBytes]byte
		if err := errors.Join(written, e.window.Read(getTo, got), e.window.Read(resultAt, result[:])); err != nil {
			e.Error(err)
		}
		assert.True(e, bytes.Equal(data, got), "round %d, of %d bytes", round, size)
		assert.Equal(e, round, binary.NativeEndian.Uint64(result[:]), "the adds so far")
		assert.Equal(e, round, wordIn(e.peer.space.pairs.Inbox(e.number()).Host, 1).Load())
	}
}

// cut shuts down the socket of that number, if the end has any. The control connection is the first.
func (e *end) cut(number int) {
	e.network.proxy.do(func() {
		if c := e.session().conn; c != nil {
			_ = unix.Shutdown(slices.Concat([]int{c.Control}, c.Flows)[number], unix.SHUT_RDWR) // it may be cut already
		}
	})
}

func TestRequestsTakeEffectOnceThroughResets(t *testing.T) {
	const resets = 8
	var seed uint64
	eachSetup(t, counterAt+wordBytes, func(t *testing.T, s setup) {
		seed, s.Flows = seed+1, 2
		a, b := s.pair(t)
		random := rand.New(rand.NewPCG(seed, 0))
		n := &jobtest.BadNetwork{Lifetime: func() int64 {
			if random.IntN(3) > 0 {
				return jobtest.Forever
			}
			return int64(math.Pow(2, 5+15*random.Float64())) // in a handshake as well as in a transfer
		}}
		a.dialThrough(n)
		b.dialThrough(n)
		var running sync.WaitGroup
		for _, e := range []*end{a, b} {
			running.Go(func() {
				e.traffic(seed, func(round uint64) bool {
					if round%4 == 0 {
						e.cut(0) // its connections may all be ones that would last
					}
					return n.Spoilt.Load() >= resets || t.Failed()
				})
			})
		}
		running.Wait()
		assert.Empty(t, append(a.reported(), b.reported()...))
	})
}

func TestSilentConnectionIsReplaced(t *testing.T) {
	const size = 1 << 20
	a, b := setup{Options: socket.Options{Flows: 1}, dev: devicetest.Host(t), windowBytes: size, timeout: 8 * time.Second}.pair(t)
	n := &jobtest.BadNetwork{Swallows: true, Lifetime: jobtest.Lifetimes(50, 50, size/2, size/2)} // the first handshake, and then the first flow
	a.dialThrough(n)
	data := noise(0, size)
	require.NoError(t, a.window.Write(0, data))
	a.run(a.request(queue.Write, 0, 0, size))
	assert.True(t, bytes.Equal(data, b.contents()))
	assert.NotZero(t, n.Spoilt.Load())
	assert.Empty(t, append(a.reported(), b.reported()...))
}

func TestEachConnectionIsMadeAgainAndItsSocketsAreClosed(t *testing.T) {
	s := setup{Options: socket.Options{Flows: 2}, dev: devicetest.Host(t), windowBytes: 4 << 20}
	zero, one := s.start(t, 0), s.start(t, 1)
	idle := openSockets(t)
	a, b := join(zero, one)
	self := zero.reach(zero)
	for _, e := range []*end{a, b, self} {
		for number := range 2 {
			e.run()
			e.cut(number)
			e.run(e.request(queue.Read, 0, s.windowBytes/2, s.windowBytes/2))
		}
	}
	a.eventually(func() bool { return openSockets(t) == idle+4*(1+s.Flows) })
	assert.Empty(t, append(a.reported(), b.reported()...))
}

func TestPeerThatIsGoneIsNamedWithoutATimeout(t *testing.T) {
	a, b := setup{dev: devicetest.Host(t), windowBytes: 64, timeout: time.Hour}.pair(t)
	p := a.scriptedPeer()
	a.network.listener.Close()
	p.conn.Close()
	assert.Regexp(t, "^rank 0: control connection: .* cannot be made again: .*connection refused", b.awaitFailure())
}

func TestLostByeIsNoFaultAndOnlyUnconfirmedPutsFailAFlush(t *testing.T) {
	for _, confirmed := range []bool{true, false} {
		a, b := setup{dev: devicetest.Host(t), windowBytes: 64}.pair(t)
		b.network.proxy.do(func() { b.network.job.HasLeft = func(context.Context, int) bool { return true } })
		put := b.request(queue.Write, 0, 0, 8)
		if b.run(put); !confirmed {
			require.Zero(t, b.try(0, put))
		}
		a.network.proxy.do(func() { a.session().end() })
		b.eventually(func() (ended bool) {
			b.network.proxy.do(func() { ended = b.session().ended })
			return ended
		})
		assert.Empty(t, b.reported())
		assert.Equal(t, confirmed, b.try(0, b.inboxRequest(queue.Read, 0)) == 0)
	}
}

func TestRedialKeepsToTheNetworkThatWorked(t *testing.T) {
	a, _ := setup{dev: devicetest.Host(t), windowBytes: 64}.pair(t)
	a.run()
	a.withSockets(func(s flow.Sockets) {
		two := flow.Address{Endpoint: wire.Endpoint{Addrs: []netip.Addr{netip.IPv6Loopback(), wire.Loopback}}}
		assert.Equal(t, []netip.Addr{wire.Loopback}, two.Through(s).Endpoint.Addrs)
	})
}

func TestAFlushOutlivesAPeerThatLeavesAfterAnOutage(t *testing.T) {
	a, b := setup{dev: devicetest.Host(t), windowBytes: 64, timeout: 4 * time.Second}.pair(t)
	b.network.proxy.do(func() { b.network.job.HasLeft = func(context.Context, int) bool { return true } })
	require.NoError(t, b.window.Write(0, []byte{1}))
	require.Zero(t, b.try(0, b.request(queue.Write, 0, 0, 8)))
	a.eventually(func() bool { return a.contents()[0] == 1 })
	for _, e := range []*end{a, b} {
		e.withSockets(func(s flow.Sockets) {
			dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
			assert.NoError(t, unix.SetsockoptSockFprog(s.Control, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &dropAll}))
		})
	}
	a.network.AwaitRepairs(a.ctx)
	a.network.Leave()
	b.run()
}
