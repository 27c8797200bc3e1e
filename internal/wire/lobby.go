package wire

import (
	"container/list"
	"context"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// guestPatience is how long a caller has for its handshake when the lobby is full.
const guestPatience = 500 * time.Millisecond

// callers holds the connections of all listeners whose handshakes are under way. Anybody can make those, so they
// get at most a quarter of the process's descriptors.
var callers = lobby{room: func() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // it cannot fail for this resource
	return int(min(max(limit.Cur/4, 1), 1<<20))
}}

type lobby struct {
	room   func() int
	mu     sync.Mutex
	guests list.List // of guest, the earliest first
}

type guest struct {
	conn  net.Conn
	since time.Time
}

// enter waits for room, or for ctx to end. To make room it closes the connection that has waited longest.
func (l *lobby) enter(ctx context.Context, conn net.Conn) (leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.guests.Len() >= l.room() && ctx.Err() == nil {
		first := l.guests.Front()
		if g, _ := first.Value.(guest); time.Since(g.since) >= guestPatience {
			_ = g.conn.Close()
			l.guests.Remove(first)
			continue
		}
		l.mu.Unlock()
		time.Sleep(acceptRetry)
		l.mu.Lock()
	}
	place := l.guests.PushBack(guest{conn, time.Now()})
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.guests.Remove(place)
	}
}
