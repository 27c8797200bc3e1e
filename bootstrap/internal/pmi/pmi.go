// Package pmi is a client of the PMI-1 launchers, MPICH's Hydra and srun --mpi=pmi2 among them, that
// passes one value from rank 0 to the other ranks.
//
// PMI-1 is lines of text on a socket that the process inherits. MPI may use the same socket, so the
// client reads only when a reply is due, and leaves the descriptor's flags alone.
package pmi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxValue is well below the 1,024 bytes that servers announce, which none of them honours.
	maxValue = 512
	// barrierTimeout is how long the barrier may take before the name service is tried.
	barrierTimeout = time.Second
	// pollMillis is how often a waiting client looks at its context.
	pollMillis = 20
)

// A Client is this process's connection to its launcher. It is for one goroutine at a time.
type Client struct {
	fd        int
	kvs       string // the name of the job's key-value space
	unread    []byte
	inBarrier bool
	inCall    bool
}

// Connect starts to speak on the inherited descriptor. If MPI has sent the init command, sendInit is false.
func Connect(ctx context.Context, fd int, sendInit bool) (*Client, error) {
	if _, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); err != nil {
		return nil, fmt.Errorf("descriptor %d (PMI_FD) is not the launcher's socket; a wrapper may have closed it: %w", fd, err)
	}
	c := &Client{fd: fd}
	if sendInit {
		if _, err := c.call(ctx, "cmd=init pmi_version=1 pmi_subversion=1", "response_to_init"); err != nil {
			return nil, err
		}
	}
	r, err := c.call(ctx, "cmd=get_my_kvsname", "my_kvsname")
	if err != nil {
		return nil, err
	}
	c.kvs = r["kvsname"]
	return c, nil
}

// Post is rank 0's half of the exchange. It returns when all ranks have begun theirs. Neither key nor
// value may hold a space or "=".
func (c *Client) Post(ctx context.Context, key, value string) error {
	if len(value) > maxValue || strings.ContainsAny(key+value, " =\n") {
		return fmt.Errorf("PMI-1 cannot carry a value of %d bytes, or one with a space or \"=\"", len(value))
	}
	if _, err := c.call(ctx, fmt.Sprintf("cmd=put kvsname=%s key=%s value=%s", c.kvs, key, value), "put_result"); err != nil {
		return err
	}
	if err := c.enterBarrier(); err != nil {
		return err
	}
	if err := c.awaitBarrier(ctx, barrierTimeout); err != nil || !c.inBarrier {
		return err
	}
	_, err := c.call(ctx, fmt.Sprintf("cmd=publish_name service=%s port=%s", c.service(key), value), "publish_result")
	if _, refused := errors.AsType[*refusal](err); err != nil && !refused {
		return err
	}
	return c.Finish(ctx)
}

// Read is the other ranks' half, to be followed by Finish.
//
// A value that was put can be read only after a barrier, and a barrier does not tell which rank it waits
// for. So when it is slow, the value also goes through the launcher's name service, and the ranks that
// are present can meet and see who is not.
func (c *Client) Read(ctx context.Context, key string) (string, error) {
	if err := c.enterBarrier(); err != nil {
		return "", err
	}
	for lookups := 0; ; lookups++ {
		if err := c.awaitBarrier(ctx, lookupPause(lookups)); err != nil {
			return "", err
		}
		if !c.inBarrier {
			r, err := c.call(ctx, fmt.Sprintf("cmd=get kvsname=%s key=%s", c.kvs, key), "get_result")
			return r["value"], err
		}
		r, err := c.call(ctx, "cmd=lookup_name service="+c.service(key), "lookup_result")
		if _, refused := errors.AsType[*refusal](err); err != nil && !refused || r["port"] != "" {
			return r["port"], err
		}
	}
}

// lookupPause is the wait for the barrier after so many lookups. It grows and varies, because one process of the
// launcher answers all ranks.
func lookupPause(lookups int) time.Duration {
	if lookups == 0 {
		return barrierTimeout + barrierTimeout/8 + rand.N(barrierTimeout/8) // rank 0 has published by then
	}
	longest := barrierTimeout / 2 << min(lookups-1, 4)
	return longest - rand.N(longest/2)
}

// service names a key in the name service, which several jobs may share.
func (c *Client) service(key string) string { return key + "." + c.kvs }

// Finish waits for the end of the exchange.
func (c *Client) Finish(ctx context.Context) error {
	for c.inBarrier {
		if r, err := c.next(ctx); err != nil {
			return err
		} else if c.inBarrier {
			return fmt.Errorf("the launcher sent %.40q during a barrier", r["cmd"])
		}
	}
	return nil
}

// Leave tells the launcher that the process may exit, and closes the descriptor. It does nothing in the
// middle of an exchange.
func (c *Client) Leave(ctx context.Context) error {
	if c.inBarrier || c.inCall {
		return nil
	}
	_, err := c.call(ctx, "cmd=finalize", "finalize_ack")
	return errors.Join(err, unix.Close(c.fd))
}

func (c *Client) enterBarrier() error {
	c.inBarrier = true
	return c.send("cmd=barrier_in")
}

// awaitBarrier is Finish for a limited time, after which inBarrier is still set.
func (c *Client) awaitBarrier(ctx context.Context, limit time.Duration) error {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	if err := c.Finish(limited); limited.Err() == nil || ctx.Err() != nil {
		return err
	}
	return nil
}

func (c *Client) call(ctx context.Context, request, answer string) (reply, error) {
	c.inCall = true
	if err := c.send(request); err != nil {
		return nil, err
	}
	for {
		r, err := c.next(ctx)
		switch {
		case err != nil:
			return nil, err
		case r["cmd"] == answer:
			c.inCall = false
			if err := r.err(); err != nil {
				return nil, err
			}
			return r, nil
		case r["cmd"] != "barrier_out":
			return nil, fmt.Errorf("the launcher sent %.40q where %q was due", r["cmd"], answer)
		}
	}
}

func (c *Client) send(request string) error {
	// One request is far smaller than a socket's buffer, so this neither blocks nor sends a part.
	if _, err := unix.SendmsgN(c.fd, []byte(request+"\n"), nil, nil, unix.MSG_NOSIGNAL); err != nil {
		return fmt.Errorf("cannot write to the launcher: %w", err)
	}
	return nil
}

// next reads one reply, and notes the end of a barrier.
func (c *Client) next(ctx context.Context) (reply, error) {
	for {
		if line, rest, ok := bytes.Cut(c.unread, []byte("\n")); ok {
			c.unread = rest
			r, err := parseReply(string(line))
			if r["cmd"] == "barrier_out" {
				c.inBarrier = false
				err = r.err()
			}
			return r, err
		}
		if len(c.unread) > maxLine {
			return nil, fmt.Errorf("the launcher sent a line of over %d bytes", maxLine)
		}
		if err := c.fill(ctx); err != nil {
			return nil, err
		}
	}
}

func (c *Client) fill(ctx context.Context) error {
	buf := make([]byte, maxLine)
	for {
		n, _, err := unix.Recvfrom(c.fd, buf, unix.MSG_DONTWAIT)
		switch {
		case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR):
		case err != nil:
			return fmt.Errorf("cannot read from the launcher: %w", err)
		case n == 0:
			return errors.New("the launcher hung up")
		default:
			c.unread = append(c.unread, buf[:n]...)
			return nil
		}
		if ctx.Err() != nil {
			return fmt.Errorf("no answer from the launcher: %w", context.Cause(ctx))
		}
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(c.fd), Events: unix.POLLIN}}, pollMillis) // the next read reports any error
	}
}
