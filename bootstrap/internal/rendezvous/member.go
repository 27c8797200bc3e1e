package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/multipeer/multipeer/internal/wire"
)

const (
	attemptLimit = 10 * time.Second // of one try to reach the root
	maxPause     = 250 * time.Millisecond
	// answerLimit is how long a member whose deadline has passed waits to hear who is missing.
	answerLimit = 500 * time.Millisecond
)

// A Root says where rank 0 may be.
type Root struct {
	Addrs  []string // "host:port", best first
	Secret Secret
	// MayBeStale marks an address that may be left over from an earlier job. A member that is refused
	// there tries again.
	MayBeStale bool
}

// A Locator finds the root. It is asked again after every failed try, with that try's error; an error
// that it returns ends the search.
type Locator func(ctx context.Context, failed error) (Root, error)

// At returns the Locator of a root whose address is known.
func At(root Root) Locator {
	return func(context.Context, error) (Root, error) { return root, nil }
}

// Join takes part in a meeting as any rank but rank 0. The root may start later.
func Join(ctx context.Context, r Rank, locate Locator) (Result, error) {
	conn, err := r.reach(ctx, locate)
	if err != nil {
		return Result{}, errors.Join(r.Err, err)
	}
	l, own, err := r.listen(ctx, []netip.Addr{conn.LocalAddr()})
	mine := memberMessage{Endpoint: &own}
	if err != nil {
		mine = memberMessage{Error: err.Error()}
	} else {
		defer l.Close()
	}
	_ = conn.SendJSON(mine) // a root that has closed the connection may still have said why
	last, rootErr := r.await(ctx, conn)
	conn.Drop()
	switch {
	case err != nil:
		return Result{}, fmt.Errorf("%v: %w", r.hello(), err)
	case rootErr != nil:
		return Result{}, rootErr
	}
	return r.connect(ctx, l, own, last)
}

func (r Rank) reach(ctx context.Context, locate Locator) (*wire.Conn, error) {
	var failed error
	remind := time.Now().Add(reminderPeriod)
	for pause := time.Millisecond; ; pause = min(pause*3/2, maxPause) {
		root, err := locate(ctx, failed)
		if err != nil {
			return nil, err
		}
		attempt, cancel := context.WithTimeout(ctx, attemptLimit)
		conn, err := wire.Dial(attempt, root.Addrs, root.Secret.Key, r.hello(), &rootMessage{})
		cancel()
		if errors.Is(err, wire.ErrRefused) {
			err = r.askWhyRefused(ctx, root, err)
		}
		switch {
		case err == nil:
			return conn, nil
		case errors.Is(err, wire.ErrRefused) && !root.MayBeStale:
			return nil, err
		case errors.Is(err, wire.ErrVersion) && !root.MayBeStale:
			return nil, fmt.Errorf("%v cannot join rank 0 at %w", r.hello(), err)
		case failed == nil || ctx.Err() == nil:
			failed = err
		}
		if time.Now().After(remind) {
			remind = time.Now().Add(reminderPeriod)
			r.Log.WarnContext(ctx, "still waiting for rank 0", "rank", r.Rank, "err", failed)
		}
		select {
		case <-time.After(pause/2 + rand.N(pause/2)): // spread out, for the sake of the root's backlog
		case <-ctx.Done():
			return nil, fmt.Errorf("rank 0 could not be reached from %v (%s); check that it starts, and that no firewall is between: %w",
				r.hello(), failed.Error(), context.Cause(ctx))
		}
	}
}

// await returns the root's last message.
func (r Rank) await(ctx context.Context, conn *wire.Conn) (rootMessage, error) {
	defer context.AfterFunc(ctx, func() {
		if !errors.Is(ctx.Err(), context.DeadlineExceeded) {
			conn.Close()
			return
		}
		conn.SetDeadline(time.Now().Add(answerLimit))
		_ = conn.SendJSON(memberMessage{GivingUp: true})
	})()
	for missing := ""; ; {
		var msg rootMessage
		err := conn.ReceiveJSON(&msg)
		switch {
		case msg.Failure != nil:
			return msg, msg.Failure
		case msg.Secret != nil:
			return msg, nil
		case err == nil:
			missing = msg.Missing
			r.noteMissing(missing)
			r.Log.InfoContext(ctx, "waiting for ranks to start", "rank", r.Rank, "missing", missing)
			continue
		}
		if missing != "" {
			missing = ", while the ranks waited for " + missing
		}
		switch {
		case ctx.Err() == nil:
			return msg, fmt.Errorf("rank 0: lost%s: %w", missing, err)
		case errors.Is(ctx.Err(), context.DeadlineExceeded):
			return msg, fmt.Errorf("rank 0: stopped answering%s: %w", missing, context.Cause(ctx))
		}
		return msg, fmt.Errorf("%v: gave up%s: %w", r.hello(), missing, context.Cause(ctx))
	}
}
