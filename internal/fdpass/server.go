package fdpass

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/usersocket"
)

// A Server serves the descriptors that are on offer. It is safe for concurrent use.
type Server struct {
	socket *usersocket.Server

	mu     sync.RWMutex // held for reading while a descriptor is sent, so that Withdraw waits
	offers map[string]int
}

// Listen starts a server with nothing on offer.
func Listen() (*Server, error) { return listen(os.Geteuid()) }

func listen(uid int) (_ *Server, err error) {
	s := &Server{offers: map[string]int{}}
	if s.socket, err = usersocket.Listen(socketPrefix, uid, s.serve); err != nil {
		return nil, fmt.Errorf("cannot open a Unix socket to pass descriptors: %w", err)
	}
	return s, nil
}

// Offer lets holders of the ticket fetch fd, any number of times. The caller still owns fd, and
// keeps it open until [Server.Withdraw] or [Server.Close] has returned.
func (s *Server) Offer(fd int) Ticket {
	ticket := Ticket{Socket: s.socket.Name, Key: rand.Text()}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.offers[ticket.Key] = fd
	return ticket
}

// Withdraw ends an offer. Descriptors that were already fetched stay valid.
func (s *Server) Withdraw(ticket Ticket) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.offers, ticket.Key)
}

// Close drops all connections and waits for the server's goroutines. It may be called again.
func (s *Server) Close() error { return s.socket.Close() }

// serve answers one request. It reports no errors: the fetching end sees them, and knows the ranks.
func (s *Server) serve(_ context.Context, conn *net.UnixConn) {
	key, err := io.ReadAll(io.LimitReader(conn, maxKey))
	if err != nil {
		return
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	if fd, ok := s.offers[string(key)]; ok {
		_, _, _ = conn.WriteMsgUnix([]byte{answerGranted}, unix.UnixRights(fd), nil)
	} else {
		_, _ = conn.Write([]byte{answerUnknown})
	}
}
