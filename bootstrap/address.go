package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/bootstrap/internal/rendezvous"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/wire"
)

const (
	// portHolderLimit is how long a rank 0 that finds its port taken tries to reach the process that has it.
	portHolderLimit = time.Second
	maxDescriptor   = 1 << 30
)

// An address is a meeting place that every rank knows beforehand.
type address struct {
	host string
	port int
	job  string // the id that the ranks' launcher gives the job; may be empty
}

func parseAddress(s string) (address, error) {
	host, portText, err := net.SplitHostPort(strings.TrimPrefix(s, "tcp://"))
	port, portErr := parsePort(portText)
	if err != nil || portErr != nil || !plausibleHost(host) {
		return address{}, errors.New("want rank 0's host and a port from 1 to 65535, as node-a:7000 or [fd00::1]:7000")
	}
	return address{host: host, port: port}, nil
}

func parsePort(s string) (int, error) {
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil || port == 0 {
		return 0, errors.New("want a port from 1 to 65535")
	}
	return int(port), nil
}

func plausibleHost(host string) bool {
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	return host != "" && len(host) < 256 && !strings.ContainsFunc(host, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`/:,[]$"'`, r)
	})
}

func (a address) String() string { return net.JoinHostPort(a.host, strconv.Itoa(a.port)) }

// loopback reports whether the address leads to this host from this host alone.
func (a address) loopback() bool {
	ip, err := netip.ParseAddr(a.host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(a.host, "localhost")
}

func (a address) root(r rendezvous.Rank) (rendezvous.Root, error) {
	secret, err := privateSecret(a.job, r)
	return rendezvous.Root{Addrs: []string{a.String()}, Secret: secret}, err
}

// meet is the [meetFunc] of ranks that know the address.
func (a address) meet(ctx context.Context, r rendezvous.Rank) (rendezvous.Result, error) {
	r.OneHost = r.OneHost || a.loopback()
	if r.Rank != 0 {
		root, err := a.root(r)
		if err != nil {
			return rendezvous.Result{}, err
		}
		return rendezvous.Join(ctx, r, rendezvous.At(root))
	}
	l, err := a.listen(ctx, r.OneHost)
	if err != nil {
		return rendezvous.Result{}, a.explain(ctx, r, err)
	}
	return a.hostAt(ctx, r, l)
}

// hostAt runs the meeting as rank 0, and closes l.
func (a address) hostAt(ctx context.Context, r rendezvous.Rank, l *net.TCPListener) (rendezvous.Result, error) {
	defer l.Close()
	root, err := a.root(r)
	if err != nil {
		return rendezvous.Result{}, err
	}
	return rendezvous.Host(ctx, r, l, root.Secret)
}

// listen keeps to a loopback address only in a job of one host. Other hosts may know this one by another name.
func (a address) listen(ctx context.Context, oneHost bool) (*net.TCPListener, error) {
	if l, err := inheritedListener(a.port); l != nil || err != nil {
		return l, err
	}
	if strings.EqualFold(a.host, "localhost") {
		a.host = wire.Loopback.String()
	}
	if _, err := netip.ParseAddr(a.host); err == nil && (oneHost || !a.loopback()) {
		// An address that is not this host's may still lead here, through NAT.
		if l, err := wire.ListenAt(ctx, a.String()); !errors.Is(err, syscall.EADDRNOTAVAIL) {
			return l, err
		}
	}
	// Other hosts may resolve a name to another address than this one does.
	a.host = ""
	return wire.ListenAt(ctx, a.String())
}

// explain says why rank 0 cannot listen. If another rank 0 of this job has the port, it tells that one,
// so that the whole job learns of the mistake.
func (a address) explain(ctx context.Context, r rendezvous.Rank, err error) error {
	if errors.Is(err, syscall.EADDRINUSE) {
		ctx, cancel := context.WithTimeout(ctx, portHolderLimit)
		defer cancel()
		unanswered := errors.New("no rank 0 of this job")
		_, holderErr := rendezvous.Join(ctx, r, func(_ context.Context, failed error) (rendezvous.Root, error) {
			root, err := a.root(r)
			root.MayBeStale = true
			if failed != nil || err != nil {
				return root, unanswered
			}
			return root, nil
		})
		if !errors.Is(holderErr, unanswered) && ctx.Err() == nil {
			return holderErr
		}
	}
	return fmt.Errorf("rank 0: cannot listen at %v: %w; name a free port of its host in %s", a, err, env.Addr)
}

// inheritedListener returns a copy of the listener that a parent opened for rank 0 on the given port. The
// original stays open, for later meetings of this process. The result is nil if there is none, as when
// a wrapper has closed the descriptor or used its number for something else.
func inheritedListener(port int) (*net.TCPListener, error) {
	fd, err := env.ListenFD.Int(-1, 0, maxDescriptor)
	if err != nil || listeningPort(fd) != port {
		return nil, err
	}
	unix.CloseOnExec(fd)
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(dup), string(env.ListenFD))
	defer file.Close()
	l, err := net.FileListener(file)
	tcp, _ := l.(*net.TCPListener)
	return tcp, err
}

// listeningPort returns the port on which fd listens, or 0.
func listeningPort(fd int) int {
	if listening, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listening == 0 {
		return 0
	}
	switch name, _ := unix.Getsockname(fd); name := name.(type) {
	case *unix.SockaddrInet4:
		return name.Port
	case *unix.SockaddrInet6:
		return name.Port
	}
	return 0
}
