package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"time"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

// A rank is a transport, with the handles that all callers share.
type rank struct {
	*transport.MultiPeerTransport
	handle C.mp_transport
	world  C.mp_team
	failures
}

const transports = kind[C.mp_transport, *rank]("transport")

func addTransport(t *transport.MultiPeerTransport, onFailure transport.OnFailure) C.mp_transport {
	r := &rank{MultiPeerTransport: t}
	r.onFailure = onFailure
	r.handle = transports.add(r, 0)
	r.world = r.addTeam(t.World())
	return r.handle
}

func configOf(p *C.mp_config) transport.Config {
	c := sizedStruct("mp_config", p)
	config := transport.Config{
		DeviceKind: device.Kind(C.GoString(c.device_kind)), GPU: C.GoString(c.gpu),
		Channels: int(c.channels), Signals: int(c.signals), Barriers: int(c.barriers), StagingBytes: length(c.staging_bytes),
		SparePeers: int(c.spare_peers), QueueMapped: c.queue_mapped != 0,
		Timeout: time.Duration(c.timeout_ns), WaitTimeout: time.Duration(c.wait_timeout_ns),
		Topology: topology.Settings{Transport: topology.Transport(C.GoString(c.transport))},
	}
	switch c.on_failure {
	case C.MP_RETURN_ERROR:
	case C.MP_END_PROCESS:
		config.OnFailure = transport.EndProcess
	default:
		refuse("on_failure is %d: give MP_RETURN_ERROR or MP_END_PROCESS", c.on_failure)
	}
	if c.peers != nil || c.peer_count != 0 {
		config.Peers = ranksOf(c.peers, c.peer_count)
	}
	return config
}

//export mp_transport_new
func mp_transport_new(ctx C.mp_context, boot C.mp_bootstrap, config *C.const_config, out *C.mp_transport) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error {
		out := result(out)
		syncEnvironment()
		settings := configOf(config)
		t, err := transport.New(ctx, bootstraps.get(boot), settings)
		if err == nil {
			*out = addTransport(t, settings.OnFailure)
		}
		return err
	})
}

//export mp_transport_exchange
func mp_transport_exchange(ctx C.mp_context, t C.mp_transport) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error { return transports.get(t).Exchange(ctx) })
}

//export mp_transport_close
func mp_transport_close(t C.mp_transport) C.mp_result {
	return guard(func() error {
		var unreported error
		err := transports.end(t, func(r *rank) (err error) {
			unreported, err = r.close()
			return err
		})
		return errors.Join(unreported, err)
	})
}

// close also closes what was made on the device, which outlives a transport that has been shrunk or has a
// retained window. unreported is a failure that the program must still be given.
func (r *rank) close() (unreported, err error) {
	if unreported, err = r.closeAndReport(); err != nil {
		return unreported, err
	}
	for _, s := range streams.under(idOf(r.handle)) {
		err = errors.Join(err, s.close())
	}
	for _, m := range modules.under(idOf(r.handle)) {
		err = errors.Join(err, m.Close())
	}
	return unreported, err
}

//export mp_transport_err
func mp_transport_err(t C.mp_transport) C.mp_result {
	return guard(func() error { return transports.get(t).Err() })
}

//export mp_transport_abort
func mp_transport_abort(t C.mp_transport, reason *C.const_char) C.mp_result {
	return guard(func() error {
		var cause error
		if reason != nil {
			cause = errors.New(C.GoString(reason))
		}
		r := transports.get(t)
		r.Abort(cause)
		r.reported.Store(true)
		return nil
	})
}

//export mp_transport_hurry
func mp_transport_hurry(t C.mp_transport) C.mp_result {
	return guard(func() error {
		transports.get(t).Hurry()
		return nil
	})
}

//export mp_transport_shrink
func mp_transport_shrink(ctx C.mp_context, t C.mp_transport, atLeast C.int, out *C.mp_transport, survivors *C.int) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error {
		out, r := result(out), transports.get(t)
		shrunk, ranks, err := r.Shrink(ctx, int(atLeast))
		if !errors.Is(err, device.ErrBadArgument) {
			r.reported.Store(true)
		}
		if err != nil {
			return err
		}
		*out = addTransport(shrunk, r.onFailure)
		if survivors != nil {
			for i, old := range ranks {
				unsafe.Slice(survivors, len(ranks))[i] = C.int(old)
			}
		}
		return nil
	})
}

//export mp_transport_connect
func mp_transport_connect(ctx C.mp_context, t C.mp_transport, peer C.int) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error { return transports.get(t).Connect(ctx, int(peer)) })
}

//export mp_transport_barrier
func mp_transport_barrier(ctx C.mp_context, t C.mp_transport) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error { return transports.get(t).Barrier(ctx) })
}
