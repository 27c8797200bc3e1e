package wire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// stagger is the head start that an address has over the next one.
	stagger = 100 * time.Millisecond
	// acceptedStagger is the head start of an address that has accepted the connection. It is probably the right one
	// on a busy host, and the next may lead there over a slower network.
	acceptedStagger = time.Second
	// routePause is the time between tries of an address to which there is no route.
	routePause = 100 * time.Millisecond
	// patience is how long a host may leave the packets of a handshake unanswered before that starts again. TCP alone
	// doubles its pauses, and so could stay silent after an outage for as long as the outage had lasted.
	patience = 2 * time.Second
)

func isAny(err error, causes ...error) bool {
	return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}

func hasNoRoute(err error) bool {
	return isAny(err, syscall.ENETUNREACH, syscall.EHOSTUNREACH, syscall.ENETDOWN, syscall.EHOSTDOWN)
}

// Interrupted reports whether an outage or a reset may be why a dial failed, so that another could succeed. That
// is not so if some address refused the connection.
func Interrupted(err error) bool {
	return !errors.Is(err, syscall.ECONNREFUSED) && (hasNoRoute(err) || isAny(err, context.DeadlineExceeded, os.ErrDeadlineExceeded,
		ErrForeign, io.EOF, io.ErrUnexpectedEOF,
		syscall.EADDRNOTAVAIL, syscall.ETIMEDOUT, syscall.ECONNRESET, syscall.ECONNABORTED, syscall.EPIPE, syscall.ENOTCONN))
}

// Dial connects to a listener that may be at any of addrs, which are "host:port", best first. It sends
// hello and reads the listener's answer into welcome, both as JSON.
//
// An address that does not answer delays the next only briefly. The hello is offered to one address at
// a time, so a listener never admits one call of Dial twice. Dial outlasts an outage: until ctx ends it keeps trying
// addresses that are silent, and those with no route unless another address has failed in another way.
func Dial(ctx context.Context, addrs []string, secret []byte, hello, welcome any) (*Conn, error) {
	return dialWith(ctx, addrs, dialerOpening, secret, hello, welcome)
}

// Ask sends one question to a [Listener] without authentication. Both ends use the empty secret, so anybody can ask and
// anybody can answer. Use the answer only for the text of an error.
func Ask(ctx context.Context, addrs []string, question, answer any) error {
	conn, err := dialWith(ctx, addrs, askerOpening, nil, question, answer)
	if err == nil {
		conn.Drop()
	}
	return err
}

// An attempt is the outcome of one try of an address.
type attempt struct {
	index int
	conn  *Conn
	err   error
}

func dialWith(ctx context.Context, addrs []string, opening string, secret []byte, hello, welcome any) (*Conn, error) {
	if len(addrs) == 0 {
		return nil, errors.New("no address to dial")
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	results := make(chan attempt)
	failures := make([]error, len(addrs)) // the last of each address
	for started, final := 0, false; !final || slices.Contains(failures, nil); {
		var tryNext <-chan time.Time
		if index := started; index < len(addrs) {
			started++
			headStart := time.NewTimer(stagger)
			tryNext = headStart.C
			running.Go(func() {
				keepTrying(ctx, index, results, func() (*Conn, error) {
					return connect(ctx, addrs[index], opening, secret, func() { headStart.Reset(acceptedStagger) })
				})
			})
		}
		select {
		case <-tryNext:
		case <-ctx.Done():
			return nil, noAnswer(ctx, addrs, failures)
		case a := <-results:
			if a.err == nil {
				if a.err = runOrClose(ctx, a.conn.raw, func() error { return a.conn.exchangeHellos(hello, welcome) }); a.err == nil {
					return a.conn, nil
				}
			} else if ctx.Err() != nil {
				return nil, noAnswer(ctx, addrs, failures)
			}
			failures[a.index], final = a.err, final || a.conn != nil || !hasNoRoute(a.err)
		}
	}
	return nil, listFailures(addrs, failures)
}

func noAnswer(ctx context.Context, addrs []string, failures []error) error {
	if known := listFailures(addrs, failures); known != nil {
		return fmt.Errorf("%w: %w", known, context.Cause(ctx))
	}
	return fmt.Errorf("no answer from %v: %w", addrs, context.Cause(ctx))
}

func listFailures(addrs []string, failures []error) (all error) {
	for i, err := range failures {
		switch {
		case err == nil:
		case all == nil:
			all = fmt.Errorf("%s: %w", addrs[i], err)
		default:
			all = fmt.Errorf("%w; %s: %w", all, addrs[i], err)
		}
	}
	return all
}

// keepTrying repeats try while its address is silent or has no route, and sends every outcome but silence.
func keepTrying(ctx context.Context, index int, results chan<- attempt, try func() (*Conn, error)) {
	for {
		conn, err := try()
		if errors.Is(err, syscall.ETIMEDOUT) && ctx.Err() == nil {
			continue
		}
		select {
		case results <- attempt{index, conn, err}:
		case <-ctx.Done():
			if err == nil {
				conn.Drop()
			}
		}
		if !hasNoRoute(err) {
			return
		}
		select {
		case <-time.After(routePause):
		case <-ctx.Done():
			return
		}
	}
}

func connect(ctx context.Context, addr, opening string, secret []byte, accepted func()) (c *Conn, err error) {
	dialer := net.Dialer{KeepAlive: -1, Control: func(_, _ string, s syscall.RawConn) error {
		limitSilence(s, patience)
		return nil
	}}
	raw, err := dialer.DialContext(ctx, "tcp", addr)
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return nil, op.Err // without the address, which the caller adds
	} else if err != nil {
		return nil, err
	}
	accepted()
	closeAtFork(raw)
	err = runOrClose(ctx, raw, func() error {
		c, err = dialerHandshake(raw, opening, secret)
		return err
	})
	switch {
	case isAny(err, io.EOF, io.ErrUnexpectedEOF, syscall.ECONNRESET):
		return nil, ErrForeign
	case err != nil:
		return nil, err
	}
	c.LimitSilence(0) // users of a Conn have deadlines or heartbeats of their own
	return c, nil
}

// limitSilence makes a socket fail once the other host has answered nothing for so long. Zero is no limit. A host
// answers also for a process that is busy or stopped.
func limitSilence(socket syscall.RawConn, limit time.Duration) {
	// Where these fail, TCP's own retransmissions remain.
	_ = socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(limit.Milliseconds()))
		if limit > 0 {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 1)
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, 1)
		}
		_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE, int(min(limit, 1)))
	})
}

// exchangeHellos sends the first frame and reads the answer to it.
func (c *Conn) exchangeHellos(hello, welcome any) error {
	if err := c.SendJSON(hello); err != nil {
		return err
	}
	answer, err := c.receive(maxHello)
	if err != nil {
		return err
	}
	return json.Unmarshal(answer, welcome)
}

// runOrClose runs a step of the handshake, and closes raw if the step fails or ctx ends first.
func runOrClose(ctx context.Context, raw net.Conn, step func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = raw.Close() })
	err := step()
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = raw.Close()
	}
	return err
}

// LimitSilence makes the connection fail once the other host has answered nothing for so long. Zero is no limit.
func (c *Conn) LimitSilence(limit time.Duration) {
	if raw, ok := c.raw.(syscall.Conn); ok {
		if socket, err := raw.SyscallConn(); err == nil {
			limitSilence(socket, limit)
		}
	}
}
