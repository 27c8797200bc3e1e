package wire

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"
)

const (
	// stagger is the head start that an address has over the next one.
	stagger = 100 * time.Millisecond
	// acceptedStagger is the head start of an address that has accepted the connection. It is probably the right one
	// on a busy host, and the next may lead there over a slower network.
	acceptedStagger = time.Second
)

// Unreachable reports whether a dial failed for lack of a route, which an outage may cause. It did not if
// some address refused the connection.
func Unreachable(err error) bool {
	return !errors.Is(err, syscall.ECONNREFUSED) && slices.ContainsFunc(
		[]error{syscall.ENETUNREACH, syscall.EHOSTUNREACH, syscall.ENETDOWN, syscall.EHOSTDOWN, syscall.ETIMEDOUT},
		func(cause error) bool { return errors.Is(err, cause) })
}

// Dial connects to a listener that may be at any of addrs, which are "host:port", best first. It sends
// hello and reads the listener's answer into welcome, both as JSON.
//
// An address that does not answer delays the next only briefly. The hello is offered to one address at
// a time, so a listener never admits one call of Dial twice.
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

func dialWith(ctx context.Context, addrs []string, opening string, secret []byte, hello, welcome any) (*Conn, error) {
	type attempt struct {
		addr string
		conn *Conn
		err  error
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	results := make(chan attempt)
	failure := errors.New("no address to dial")
	for started, failed := 0, 0; failed < len(addrs); {
		var tryNext <-chan time.Time
		if started < len(addrs) {
			a := attempt{addr: addrs[started]}
			started++
			headStart := time.NewTimer(stagger)
			tryNext = headStart.C
			running.Go(func() {
				a.conn, a.err = connect(ctx, a.addr, opening, secret, func() { headStart.Reset(acceptedStagger) })
				select {
				case results <- a:
				case <-ctx.Done():
					if a.err == nil {
						a.conn.Drop()
					}
				}
			})
		}
		select {
		case <-tryNext:
		case <-ctx.Done():
			return nil, fmt.Errorf("no answer from %v: %w", addrs, context.Cause(ctx))
		case a := <-results:
			if a.err == nil {
				a.err = runOrClose(ctx, a.conn.raw, func() error { return a.conn.exchangeHellos(hello, welcome) })
			}
			if a.err == nil {
				return a.conn, nil
			}
			if failed++; failed == 1 {
				failure = fmt.Errorf("%s: %w", a.addr, a.err)
			} else {
				failure = fmt.Errorf("%w; %s: %w", failure, a.addr, a.err)
			}
		}
	}
	return nil, failure
}

func connect(ctx context.Context, addr, opening string, secret []byte, accepted func()) (c *Conn, err error) {
	dialer := net.Dialer{KeepAlive: -1} // users of a Conn have deadlines or heartbeats of their own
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
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) {
		err = ErrForeign
	}
	return c, err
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
