package transport

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/queue"
	"github.com/multipeer/multipeer/nvl"
	"github.com/multipeer/multipeer/socket"
	"github.com/multipeer/multipeer/topology"
)

// NoTimeout in [Config.WaitTimeout] lets a wait last until it succeeds or the transport fails.
const NoTimeout time.Duration = -1

// An OnFailure says what becomes of a call that fails on a stream of the caller's own, such as a
// framework's. The program may wait for such a stream without this library, and would then take the
// call's output for right.
type OnFailure int

const (
	// ReturnError ends the call like any other. The program must ask for the error before it uses the
	// output, by a Sync or by [MultiPeerTransport.Err].
	ReturnError OnFailure = iota
	// EndProcess keeps the call, and so its stream, from ending until the program has been given the
	// error: see [MultiPeerTransport.Acknowledge]. If that does not happen within a second, the transport
	// prints the error and ends the process with status 1.
	EndProcess
)

// Config adjusts a transport. The zero Config works: a zero field takes the value of the variable
// named beside it, or else its default.
type Config struct {
	// Device is the caller's own device, which must stay open until Close has returned nil. If it is
	// nil, the transport opens one and closes it.
	Device *device.Device
	// DeviceKind is the kind to open: by default CUDA where there is a GPU. MULTIPEER_DEVICE.
	DeviceKind device.Kind
	// GPU names the GPU to open, by ordinal or UUID. By default the rank's number on its host chooses.
	GPU string

	// The next four size the memory of each pair, and must be equal on all ranks. The defaults need
	// under 8 MiB for each mapped peer, and 15 KiB for each network peer that is not in use.

	// Channels is the number of independent, ordered streams to each peer: 16 by default.
	Channels int
	// Signals is the number of signals that each peer can raise on this rank: 256 by default.
	Signals int
	// Barriers is the number of independent barriers: 256 by default.
	Barriers int
	// StagingBytes is the size of each channel's buffer for large sends, a multiple of 1 KiB: 440 KiB
	// by default.
	StagingBytes int

	// Peers lists the network peers that Exchange connects: all if it is nil. A pair is connected when
	// either end lists the other. Peers that the plan maps are always connected, demoted or not.
	Peers []int
	// SparePeers above 0 also connects this rank to all others that set it, as far as a network reaches them.
	SparePeers int
	// QueueMapped gives the rank itself and its mapped peers a second path, through the best network
	// that the pair has. It must be equal on all ranks.
	QueueMapped bool
	// ProxySpin is how long the proxy of a network keeps a core after traffic, before it starts to
	// sleep: 10 ms by default. MULTIPEER_PROXY_SPIN.
	ProxySpin time.Duration
	// RDMA holds this rank's settings for ibgda and verbs.
	RDMA ibgda.Options
	// TCP holds those for tcp.
	TCP socket.Options

	// Timeout bounds New and Exchange, and is the silence after which a rank counts as lost: two
	// minutes by default. MULTIPEER_TIMEOUT.
	Timeout time.Duration
	// WaitTimeout bounds a wait on a live peer, in a kernel or in a later collective call: ten minutes
	// by default, or [NoTimeout]. MULTIPEER_WAIT_TIMEOUT.
	WaitTimeout time.Duration
	// OnFailure is [ReturnError] by default. Ranks may differ in it.
	OnFailure OnFailure
	// Check turns the checking mode on, which finds mistakes in kernels and makes them much slower. It must be
	// equal on all ranks. MULTIPEER_CHECK.
	Check bool

	// Topology holds this rank's wishes for the plan.
	Topology topology.Settings
	// Sharing lists the ways in which this rank may share memory: all by default. Their order is
	// fixed. MULTIPEER_SHARING.
	Sharing []nvl.Sharing

	// Logger gets warnings and, at lower levels, each choice and step. By default they go to standard
	// error. MULTIPEER_DEBUG.
	Logger *slog.Logger
}

// resolved returns c with every default filled in. The timeouts and the logger are usable even with
// an error, because the rank must still meet the others to tell them of it.
func (c Config) resolved(size int) (Config, error) {
	var errs [10]error
	if c.Logger == nil {
		c.Logger, errs[0] = env.Logger()
	}
	errs[1] = c.resolveTimeouts()
	errs[2] = c.resolveSharing()
	c.Topology, errs[3] = c.Topology.WithEnv()

	shape := layout.DefaultShape()
	c.Channels = cmp.Or(c.Channels, shape.Channels)
	c.Signals = cmp.Or(c.Signals, shape.Signals)
	c.Barriers = cmp.Or(c.Barriers, shape.Barriers)
	c.StagingBytes = cmp.Or(c.StagingBytes, shape.StagingBytes)
	if err := c.shape().Validate(); err != nil {
		errs[4] = fmt.Errorf("its Config has %w", err)
	}
	errs[5] = c.resolveNetwork(size)
	c.RDMA, errs[6] = c.RDMA.WithEnv()
	_, errs[7] = c.TCP.WithEnv() // its defaults depend on the other ranks
	if c.OnFailure != ReturnError && c.OnFailure != EndProcess {
		errs[8] = fmt.Errorf("its Config has the OnFailure %d: use ReturnError or EndProcess", c.OnFailure)
	}
	if !c.Check {
		c.Check, errs[9] = env.Check.Bool(false)
	}
	if c.Device != nil && (c.GPU != "" || c.DeviceKind != "") {
		return c, errors.New("its Config has a Device, and a GPU or DeviceKind too; give one or the other")
	}
	return c, errors.Join(errs[:]...)
}

func (c *Config) resolveNetwork(size int) (err error) {
	c.Peers = slices.Clone(c.Peers)
	if i := slices.IndexFunc(c.Peers, func(peer int) bool { return peer < 0 || peer >= size }); i >= 0 {
		return fmt.Errorf("its Config lists the peer %d, but the job has ranks 0 to %d", c.Peers[i], size-1)
	}
	switch {
	case c.SparePeers < 0:
		return fmt.Errorf("its Config has %d SparePeers: use 0 or more", c.SparePeers)
	case c.ProxySpin < 0:
		return fmt.Errorf("its Config has the ProxySpin %v: use a positive one", c.ProxySpin)
	case c.ProxySpin == 0:
		c.ProxySpin, err = env.ProxySpin.Duration(queue.DefaultSpin)
	}
	return err
}

func (c *Config) resolveTimeouts() error {
	var errs [2]error
	switch {
	case c.Timeout == 0:
		c.Timeout, errs[0] = env.Timeout.Duration(env.DefaultTimeout)
	case c.Timeout < 0:
		c.Timeout, errs[0] = env.DefaultTimeout, fmt.Errorf("its Config has the Timeout %v: use a positive one", c.Timeout)
	}
	switch {
	case c.WaitTimeout == 0:
		c.WaitTimeout, errs[1] = env.WaitTimeout.DurationOrOff(env.DefaultWaitTimeout)
		c.WaitTimeout = cmp.Or(c.WaitTimeout, NoTimeout)
	case c.WaitTimeout < NoTimeout:
		errs[1] = fmt.Errorf("its Config has the WaitTimeout %v: use a positive one, or NoTimeout", c.WaitTimeout)
	}
	return errors.Join(errs[:]...)
}

func (c *Config) resolveSharing() (err error) {
	if len(c.Sharing) == 0 {
		c.Sharing, err = env.Parse(env.Sharing, nil, nvl.ParseSharing)
		return err
	}
	var ways []nvl.Sharing
	for _, way := range c.Sharing {
		parsed, err := nvl.ParseSharing(string(way))
		if err != nil {
			return fmt.Errorf("its Config's Sharing: %w", err)
		}
		ways = append(ways, parsed...)
	}
	c.Sharing = ways
	return nil
}

func (c *Config) shape() layout.Shape {
	return layout.Shape{Channels: c.Channels, Signals: c.Signals, Barriers: c.Barriers, StagingBytes: c.StagingBytes}
}
