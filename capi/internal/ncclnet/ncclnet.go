// Package ncclnet is the Go half of the NCCL network plugin: it finds interfaces, makes connections, and
// carries long messages over package flow. The C++ half, in capi, holds NCCL's tables: v8 for NCCL 2.20 to 2.27, v11 for
// 2.28 and 2.29, and v12 for 2.30.
//
// A [Comm] carries messages in one direction. NCCL's own thread announces every message on a socket that only the
// C++ half uses. A short message travels with its announcement, so it involves neither Go nor another thread. For a
// long one both ends post a buffer to their [Mailbox], and one goroutine, the worker, splits it among the flows.
//
// Only the Close methods wait, and only for this process's own threads.
package ncclnet

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/flow"
	"github.com/multipeer/multipeer/socket"
)

// defaultFlows does not grow with the cores, as that of package socket does: NCCL makes a connection for each
// channel, peer and direction, and keeps a core for its own proxy.
const defaultFlows = 3

// A Net is the plugin's state in one process. Its methods may be called from any thread.
type Net struct {
	settings
	devices []Device
	worker  *worker

	lifetime context.Context
	cancel   context.CancelFunc
	dialing  sync.WaitGroup

	mu        sync.Mutex
	listeners map[int]*flow.Listener // by device
	listens   map[uint64]*Listen     // by label
	lastLabel uint64
	dials     map[Handle]chan outcome
}

type settings struct {
	socket.Options
	timeout     time.Duration // for a dial, and for a silent peer
	waitTimeout time.Duration // for a peer to connect; zero means none
}

// An outcome is the result of dialling or accepting.
type outcome struct {
	comm *Comm
	err  error
}

// Open reads the environment and starts the threads, which sleep until there is a long message.
func Open() (*Net, error) {
	s, err := readSettings()
	if err != nil {
		return nil, err
	}
	n := &Net{settings: s, listeners: map[int]*flow.Listener{}, listens: map[uint64]*Listen{}, dials: map[Handle]chan outcome{}}
	if n.devices, err = findDevices(); err != nil {
		return nil, err
	}
	if n.worker, err = startWorker(s.Options); err != nil {
		return nil, err
	}
	n.lifetime, n.cancel = context.WithCancel(context.Background())
	return n, nil
}

func readSettings() (s settings, err error) {
	if !env.TCPInline.IsSet() {
		// NCCL cuts all but large transfers to this size or less, and for those the worker costs more than it gains.
		s.InlineBytes = flow.MaxInline
	}
	if !env.TCPFlows.IsSet() {
		s.Flows = defaultFlows
	}
	var errs [3]error
	s.Options, errs[0] = s.WithEnv()
	s.timeout, errs[1] = env.Timeout.Duration(env.DefaultTimeout)
	s.waitTimeout, errs[2] = env.WaitTimeout.DurationOrOff(env.DefaultWaitTimeout)
	// One of the connections that a dial can make is for the announcements.
	s.Flows, s.Threads = min(s.Flows, flow.MaxFlows-1), max(s.Threads, 0)
	return s, errors.Join(errs[:]...)
}

// Devices returns how many interfaces are in use.
func (n *Net) Devices() int { return len(n.devices) }

// Device returns one of them.
func (n *Net) Device(index int) (Device, error) {
	if index < 0 || index >= len(n.devices) {
		return Device{}, fmt.Errorf("there is no device %d of %d", index, len(n.devices))
	}
	return n.devices[index], nil
}

// String describes the interfaces and settings, for NCCL's log.
func (n *Net) String() string {
	devices := make([]string, len(n.devices))
	for i, d := range n.devices {
		devices[i] = fmt.Sprintf("[%d]%s:%v", i, d.Name, d.Addr)
	}
	return fmt.Sprintf("using %s; %d flows a connection, %d threads", strings.Join(devices, " "), n.Flows, n.Threads)
}

// Close ends the Net with all its Listens and Comms. None of them may be used afterwards.
func (n *Net) Close() {
	n.cancel()
	n.dialing.Wait()
	for _, l := range n.listeners {
		l.Close()
	}
	n.worker.stop()
}
