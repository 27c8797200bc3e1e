package fdpass

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/usersocket"
)

// Fetch returns this process's own descriptor for the one that the ticket names. The caller closes
// it; child processes do not inherit it.
func Fetch(ctx context.Context, ticket Ticket) (int, error) { return fetch(ctx, ticket, os.Geteuid()) }

func fetch(ctx context.Context, ticket Ticket, uid int) (int, error) {
	if !strings.HasPrefix(ticket.Socket, socketPrefix) || ticket.Key == "" || len(ticket.Key) > maxKey {
		return -1, errors.New("the ticket for its descriptor is malformed")
	}
	conn, err := usersocket.Dial(ctx, ticket.Socket, uid)
	switch {
	case errors.Is(err, usersocket.ErrUnreachable):
		return -1, fmt.Errorf("%w; containers must share a network namespace to pass descriptors", err)
	case errors.As(err, new(usersocket.OtherUserError)):
		return -1, fmt.Errorf("%w; run all ranks of a host as one user", err)
	case err != nil:
		return -1, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	fd, err := request(conn, ticket.Key)
	if err != nil && ctx.Err() != nil {
		return -1, fmt.Errorf("its Unix socket gave no descriptor: %w", context.Cause(ctx))
	}
	return fd, err
}

func request(conn *net.UnixConn, key string) (int, error) {
	_, err := conn.Write([]byte(key))
	if err == nil {
		err = conn.CloseWrite()
	}
	if err != nil {
		return -1, fmt.Errorf("its Unix socket gave no descriptor: %w", err)
	}
	answer, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4))
	_, n, flags, _, err := conn.ReadMsgUnix(answer, control) // sets close-on-exec
	if err != nil {
		return -1, fmt.Errorf("its Unix socket gave no descriptor: %w", err)
	}
	fds := descriptorsIn(control[:n])
	if answer[0] == answerGranted && len(fds) == 1 {
		return fds[0], nil
	}
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
	switch {
	case answer[0] == answerUnknown:
		return -1, errors.New("its descriptor is no longer on offer")
	case flags&unix.MSG_CTRUNC != 0 && len(fds) == 0:
		return -1, errors.New("this process cannot take another descriptor; raise its limit with ulimit -n")
	}
	return -1, errors.New("its Unix socket gave a malformed answer")
}

func descriptorsIn(control []byte) []int {
	var fds []int
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote them
	for i := range messages {
		if rights, err := unix.ParseUnixRights(&messages[i]); err == nil {
			fds = append(fds, rights...)
		}
	}
	return fds
}
