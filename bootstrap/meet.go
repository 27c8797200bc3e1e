package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/bootstrap/internal/rendezvous"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/internal/wire"
)

// A place is a process's position in a job, as its launcher or its caller tells it.
type place struct {
	rank, size int
	localRank  int
	oneHost    bool // all ranks are known to be on this host
}

// A meetFunc hosts or joins a meeting as one rank.
type meetFunc func(ctx context.Context, r rendezvous.Rank) (rendezvous.Result, error)

// meet checks a rank's settings and calls run, which must finish within MULTIPEER_TIMEOUT.
func meet(ctx context.Context, p place, run meetFunc) (*connected, error) {
	if p.size < 1 || p.size > control.MaxSize || p.rank < 0 || p.rank >= p.size {
		return nil, fmt.Errorf("rank %d of %d: want a size from 1 to %d and a rank from 0 to one below it", p.rank, p.size, control.MaxSize)
	}
	log, logErr := env.Logger()
	timeout, timeoutErr := setUpTimeout()
	if err := errors.Join(logErr, timeoutErr); err != nil {
		return nil, fmt.Errorf("rank %d: %w", p.rank, err)
	}
	if p.size == 1 {
		return &connected{mesh: control.SingleMesh()}, nil
	}
	// A rank whose MULTIPEER_SOCKET_IFNAME is wrong still goes to the meeting, so that all ranks get its error.
	_, filterErr := wire.ChooseAddrs(wire.Loopback)

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	start := time.Now()
	var missing atomic.Value
	missing.Store("rank 0 or the others")
	defer waits.OfferSetUp(p.rank, p.size, func() string { return fmt.Sprint("the meeting of the ranks is waiting for ", missing.Load()) })()
	met, err := run(ctx, rendezvous.Rank{Rank: p.rank, Size: p.size, Timeout: timeout, Log: log, OneHost: p.oneHost, Err: filterErr, Missing: &missing})
	if err != nil {
		if cause := ctx.Err(); errors.Is(cause, context.Canceled) && !errors.Is(err, cause) {
			err = fmt.Errorf("%w (%w)", err, cause)
		}
		return nil, err
	}
	log.LogAttrs(ctx, slog.LevelInfo, "ranks have met", slog.Int("rank", p.rank), slog.Int("size", p.size),
		slog.Any("addrs", met.Addrs), slog.Duration("took", time.Since(start)))
	if p.localRank == unknown {
		p.localRank = met.LocalRank
	}
	return &connected{mesh: met.Mesh, localRank: p.localRank, addrs: met.Addrs}, nil
}

func setUpTimeout() (time.Duration, error) { return env.Timeout.Duration(env.DefaultTimeout) }

// asBootstrap keeps a nil pointer from becoming an interface that is not nil.
func asBootstrap(c *connected, err error) (Bootstrap, error) {
	if err != nil {
		return nil, err
	}
	return c, nil
}
