// Package usersocket connects processes of one user on one host.
//
// A socket has a random name in the abstract namespace, so groups that start at once cannot clash, and even a killed
// process leaves nothing behind. That namespace belongs to the network namespace: containers that do not share one
// cannot reach each other. Abstract sockets have no file permissions, so both ends ask the kernel who the other is.
package usersocket

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// network is a stream. On a packet socket, Linux can report the end to a reader while the peer's last packet is
	// still queued, if the peer sends it and hangs up in the middle of the read.
	network = "unix"
	// callTimeout is how long a server keeps a connection. A real caller makes its request at once.
	callTimeout = 30 * time.Second
	// acceptPause keeps a process that is out of descriptors from spinning on accept.
	acceptPause = 10 * time.Millisecond
	// backlogPause is the wait before connecting again to a server whose backlog is full.
	backlogPause = time.Millisecond
)

// ErrUnreachable is the error of [Dial] when this network namespace has no such socket.
var ErrUnreachable = errors.New("its Unix socket cannot be reached from here")

// A Server takes the connections of one user.
type Server struct {
	Name string

	listener *net.UnixListener
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// Listen calls serve, on a goroutine of its own, for each connection of the given user. The prefix of the socket's name
// begins with "@". The connection and the context given to serve end at Close.
func Listen(prefix string, uid int, serve func(context.Context, *net.UnixConn)) (*Server, error) {
	name := prefix + rand.Text()
	listener, err := net.ListenUnix(network, &net.UnixAddr{Net: network, Name: name})
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{Name: name, listener: listener, stop: stop}
	s.running.Go(func() { s.accept(ctx, uid, serve) })
	return s, nil
}

// Close drops all connections and waits for the server's goroutines. It may be called again.
func (s *Server) Close() error {
	s.stop()
	err := s.listener.Close()
	s.running.Wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

func (s *Server) accept(ctx context.Context, uid int, serve func(context.Context, *net.UnixConn)) {
	for ctx.Err() == nil {
		conn, err := s.listener.AcceptUnix()
		if err != nil {
			select {
			case <-ctx.Done():
			case <-time.After(acceptPause):
			}
			continue
		}
		s.running.Go(func() {
			defer conn.Close()
			if checkUser(conn, uid) == nil && conn.SetDeadline(time.Now().Add(callTimeout)) == nil {
				defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
				serve(ctx, conn)
			}
		})
	}
}

// Dial connects to a server that runs as the given user.
func Dial(ctx context.Context, name string, uid int) (*net.UnixConn, error) {
	var dialer net.Dialer
	for ctx.Err() == nil {
		conn, err := dialer.DialUnix(ctx, network, nil, &net.UnixAddr{Net: network, Name: name})
		switch {
		case err == nil:
			if err := checkUser(conn, uid); err != nil {
				return nil, errors.Join(err, conn.Close())
			}
			return conn, nil
		case errors.Is(err, unix.EAGAIN):
			time.Sleep(backlogPause)
		case errors.Is(err, unix.ECONNREFUSED):
			return nil, ErrUnreachable
		case ctx.Err() == nil:
			return nil, fmt.Errorf("cannot connect to its Unix socket: %w", err)
		}
	}
	return nil, fmt.Errorf("cannot connect to its Unix socket: %w", context.Cause(ctx))
}

// An OtherUserError is the error of [Dial] when the server runs as another user.
type OtherUserError struct{ Theirs, Ours int }

func (e OtherUserError) Error() string {
	return fmt.Sprintf("the other process runs as user %d and this one as user %d", e.Theirs, e.Ours)
}

func checkUser(conn *net.UnixConn, uid int) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var cred *unix.Ucred
	if ctlErr := raw.Control(func(fd uintptr) {
		cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); ctlErr != nil {
		return ctlErr
	}
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	if int(cred.Uid) != uid {
		return OtherUserError{int(cred.Uid), uid}
	}
	return nil
}
