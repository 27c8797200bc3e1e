package flow

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// ticks is the number of heartbeats in a timeout. Silence is counted in ticks and not by the clock, so
// that a job which was suspended as a whole blames nobody.
const ticks = 4

// Options adjust an [Engine].
type Options struct {
	// Threads move the flows' bytes. With none, [Engine.Poll] does.
	Threads int
	// Spin is how long a thread stays awake after its last work.
	Spin time.Duration
	// Timeout is the silence after which a Conn fails. Zero is never, and sends no heartbeats. Both ends
	// must have the same.
	Timeout time.Duration
}

// An Engine serves Conns. Only Wake may be called by others than its owner.
type Engine struct {
	timeout  time.Duration
	lastTick time.Time

	epoll  int // of the control connections
	events [64]unix.EpollEvent
	conns  map[int32]*Conn // by control connection

	own     pump // has flows only if there are no threads
	threads []*pump
	opened  int // counts flows, to deal them to the threads
	running sync.WaitGroup
}

// NewEngine starts an engine.
func NewEngine(o Options) (_ *Engine, err error) {
	e := &Engine{timeout: o.Timeout, lastTick: time.Now(), conns: map[int32]*Conn{}}
	if e.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := e.own.bell.open(); err != nil {
		_ = unix.Close(e.epoll)
		return nil, err
	}
	for range o.Threads {
		p := new(pump)
		if err := p.bell.open(); err != nil {
			e.Close()
			return nil, err
		}
		e.threads = append(e.threads, p)
		e.running.Go(func() { p.run(&e.own.bell, o.Spin) })
	}
	return e, nil
}

// Open makes a Conn of sockets, which it takes over even if it fails. Bodies of up to inline bytes will
// travel with their announcements.
func (e *Engine) Open(sockets Sockets, inline int) (*Conn, error) {
	// Edges, so that what the owner chooses to leave unread does not keep it awake.
	watch := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLOUT | unix.EPOLLRDHUP | unix.EPOLLET, Fd: int32(sockets.Control)}
	if err := unix.EpollCtl(e.epoll, unix.EPOLL_CTL_ADD, sockets.Control, &watch); err != nil {
		sockets.Close()
		return nil, os.NewSyscallError("epoll_ctl", err)
	}
	c := &Conn{
		Sockets: sockets, engine: e, inline: min(inline, MaxInline),
		in: make([]byte, bufferBytes), out: make([]byte, 0, bufferBytes),
	}
	for i, fd := range sockets.Flows {
		f := &flow{conn: c, index: i, fd: fd, pump: &e.own}
		if len(e.threads) > 0 {
			f.pump = e.threads[e.opened%len(e.threads)]
		}
		e.opened++
		c.flows = append(c.flows, f)
		f.pump.add(f)
	}
	e.conns[watch.Fd] = c
	return c, nil
}

// Poll finds the Conns that have messages, keeps the heartbeats going and, in an engine without threads,
// moves some bytes. It reports whether it moved any.
func (e *Engine) Poll() bool {
	for _, event := range ready(e.epoll, e.events[:]) {
		if c := e.conns[event.Fd]; c != nil && event.Events != unix.EPOLLOUT {
			c.readable = true
			c.ending = c.ending || event.Events&^(unix.EPOLLIN|unix.EPOLLOUT) != 0
		}
	}
	if e.timeout > 0 && time.Since(e.lastTick) >= e.timeout/ticks {
		e.lastTick = time.Now()
		for _, c := range e.conns {
			c.tick()
		}
	}
	return e.own.turn()
}

// Wait sleeps for at most limit, until there may be something new to poll for or Wake is called.
func (e *Engine) Wait(limit time.Duration) {
	if e.timeout > 0 {
		limit = min(limit, e.timeout/ticks)
	}
	e.own.sleep(e.epoll, limit)
}

// Wake ends the current Wait, or else the next. It must not be called after Close.
func (e *Engine) Wake() { e.own.bell.ring() }

// Close closes the Conns that are still open, and ends the threads.
func (e *Engine) Close() {
	for _, c := range e.conns {
		c.Close()
	}
	for _, p := range e.threads {
		p.stopped.Store(true)
		p.bell.ring()
	}
	e.running.Wait()
	for _, p := range e.threads {
		p.bell.close()
	}
	e.own.bell.close()
	_ = unix.Close(e.epoll)
}
