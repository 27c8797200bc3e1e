package wire

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// handshakeLimit is how long a caller that sends nothing may hold a descriptor.
	handshakeLimit = 30 * time.Second
	acceptRetry    = 10 * time.Millisecond
)

// An Arrival is an authenticated connection. Its dialer waits for one frame, the welcome.
type Arrival struct {
	Conn   *Conn
	Hello  []byte // JSON
	Secret int    // which of the listener's secrets the dialer has
}

// An Answerer answers a question of [Ask]. The question is JSON that anybody may have sent, and the answer is sent as
// JSON. It is called from many goroutines, and must return when ctx ends.
type Answerer func(ctx context.Context, question []byte) any

// A Listener accepts connections on a socket, and delivers those whose dialer knows one of its secrets. Each handshake has its
// own goroutine, so a slow or silent caller delays no other.
type Listener struct {
	socket   *net.TCPListener
	secrets  [][]byte
	answer   Answerer // may be nil
	arrivals chan Arrival
	versions chan net.Addr
	refused  atomic.Int64
	greeting atomic.Int32 // handshakes under way
	starved  atomic.Pointer[starvation]
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// A starvation is a run of attempts to accept that have failed for lack of descriptors.
type starvation struct {
	since time.Time
	err   error
}

// NewListener starts to accept on the socket.
func NewListener(socket *net.TCPListener, secrets ...[]byte) *Listener {
	return NewAnsweringListener(socket, nil, secrets...)
}

// NewAnsweringListener is [NewListener] for a listener that also answers [Ask].
func NewAnsweringListener(socket *net.TCPListener, answer Answerer, secrets ...[]byte) *Listener {
	ctx, stop := context.WithCancel(context.Background())
	l := &Listener{socket: socket, secrets: secrets, answer: answer, arrivals: make(chan Arrival), versions: make(chan net.Addr, 1), stop: stop}
	_ = socket.SetDeadline(time.Time{})
	l.running.Go(func() { l.accept(ctx) })
	return l
}

// Arrivals delivers the admitted connections, which the receiver then owns.
func (l *Listener) Arrivals() <-chan Arrival { return l.arrivals }

// Refused counts the multipeer processes that came with another secret.
func (l *Listener) Refused() int { return int(l.refused.Load()) }

// Starved returns why no caller could be accepted for the last limit, if that is for lack of descriptors, and else
// nil. Time in which handshakes hold descriptors does not count, so strangers cannot cause the error.
func (l *Listener) Starved(limit time.Duration) error {
	if s := l.starved.Load(); s != nil && time.Since(s.since) >= limit {
		return s.err
	}
	return nil
}

// OtherVersions delivers the addresses of callers that seem to be a release with another handshake. They are
// not authenticated. While one address waits to be received, the others are dropped.
func (l *Listener) OtherVersions() <-chan net.Addr { return l.versions }

// Close stops accepting and drops the connections not yet delivered. The socket stays open, and may
// serve another Listener. Close may be called twice.
func (l *Listener) Close() {
	l.stop()
	_ = l.socket.SetDeadline(time.Unix(1, 0))
	l.running.Wait()
}

func (l *Listener) accept(ctx context.Context) {
	for {
		raw, err := l.socket.Accept()
		if (errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)) && l.greeting.Load() == 0 && l.hasCaller() {
			l.starved.CompareAndSwap(nil, &starvation{time.Now(), err})
		} else {
			l.starved.Store(nil)
		}
		switch {
		case err == nil:
			closeAtFork(raw)
			l.greeting.Add(1)
			leave := callers.enter(ctx, raw)
			l.running.Go(func() {
				defer l.greeting.Add(-1)
				l.admit(ctx, raw, leave)
			})
		case ctx.Err() != nil || errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(acceptRetry) // out of descriptors, until some handshake times out
		}
	}
}

// hasCaller reports whether a connection waits to be accepted. Without a free descriptor, Accept fails either way.
func (l *Listener) hasCaller() (waits bool) {
	if raw, err := l.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a closed socket has no caller
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			waits = n > 0
		})
	}
	return waits
}

func (l *Listener) admit(ctx context.Context, raw net.Conn, leaveLobby func()) {
	limited, cancel := context.WithTimeout(ctx, handshakeLimit)
	defer cancel()
	var a Arrival
	var asks bool
	err := runOrClose(limited, raw, func() (err error) {
		if a, asks, err = listenerHandshake(raw, l.secrets); err != nil {
			l.refuse(raw, err)
			return err
		}
		if a.Hello, err = a.Conn.receive(maxHello); err == nil && asks && l.answer != nil {
			return a.Conn.SendJSON(l.answer(limited, a.Hello))
		}
		return err
	})
	leaveLobby()
	if err != nil || asks {
		_ = raw.Close()
		return
	}
	select {
	case l.arrivals <- a:
	case <-ctx.Done():
		a.Conn.Close()
	}
}

// refuse says no to a multipeer process whose handshake has failed, so that it stops trying. Others get no answer.
func (l *Listener) refuse(raw net.Conn, why error) {
	switch {
	case errors.Is(why, ErrRefused):
		l.refused.Add(1)
	case errors.Is(why, ErrVersion):
		select {
		case l.versions <- raw.RemoteAddr():
		default:
		}
	default:
		return
	}
	_ = writeOpening(raw, listenerOpening, nil)
	// The caller closes first. To close with its bytes unread would send a reset, which can overtake the answer.
	_, _ = io.CopyN(io.Discard, raw, 2*maxHello)
}
