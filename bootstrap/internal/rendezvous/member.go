package rendezvous

import (
	"context"
	crand "crypto/rand"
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

// A visit is a member's side of one meeting.
type visit struct {
	Rank
	id       string
	tries    int
	timedOut bool   // the last try
	root     Root   // the one that has been reached
	missing  string // as the root has last said
}

// Join takes part in a meeting as any rank but rank 0. The root may start later.
func Join(ctx context.Context, r Rank, locate Locator) (Result, error) {
	v := &visit{Rank: r, id: crand.Text()}
	conn, err := v.reach(ctx, locate)
	if err != nil {
		return Result{}, errors.Join(r.Err, err)
	}
	l, own, err := r.listen(ctx, []netip.Addr{conn.LocalAddr()})
	if err != nil {
		_, _ = v.await(ctx, conn, memberMessage{Error: err.Error()})
		return Result{}, fmt.Errorf("%v: %w", r.hello(), err)
	}
	last, err := v.await(ctx, conn, memberMessage{Endpoint: &own})
	if err != nil {
		_ = l.Close()
		return Result{}, err
	}
	return r.connect(ctx, l, own, last, func() {})
}

// dial makes one try to reach the root. A try is given up early, since an outage may have caught it in its handshake. The
// next then gets longer, since the root or the name service may only be slow.
func (v *visit) dial(ctx context.Context) (*wire.Conn, error) {
	limit := attemptLimit
	if !v.timedOut {
		limit = min(v.patience(), limit)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	v.tries++
	h := v.hello()
	h.Visit, h.Try = v.id, v.tries
	conn, err := wire.Dial(ctx, v.root.Addrs, v.root.Secret.Key, h, &rootMessage{})
	v.timedOut = err != nil && ctx.Err() != nil
	return conn, err
}

func (v *visit) reach(ctx context.Context, locate Locator) (*wire.Conn, error) {
	r := v.Rank
	var failed error
	remind := time.Now().Add(reminderPeriod)
	for pause := time.Millisecond; ; pause = min(pause*3/2, maxPause) {
		root, err := locate(ctx, failed)
		if err != nil {
			return nil, err
		}
		v.root = root
		conn, err := v.dial(ctx)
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
		if !sleep(ctx, pause/2+rand.N(pause/2)) { // spread out, for the sake of the root's backlog
			return nil, fmt.Errorf("rank 0 could not be reached from %v (%s); check that it starts, and that no firewall is between: %w",
				r.hello(), failed.Error(), context.Cause(ctx))
		}
	}
}

// await gives the root the member's message, and returns the root's last. It closes conn.
func (v *visit) await(ctx context.Context, conn *wire.Conn, mine memberMessage) (rootMessage, error) {
	v.root.Addrs = []string{conn.RemoteAddr().String()}
	last, err := v.converse(ctx, conn, mine)
	for err != nil && ctx.Err() == nil {
		if conn, err = v.comeBack(ctx); err != nil {
			break
		}
		last, err = v.converse(ctx, conn, mine)
	}
	missing := ""
	if v.missing != "" {
		missing = ", while the ranks waited for " + v.missing
	}
	switch {
	case last.Failure != nil:
		return last, last.Failure
	case err == nil:
		return last, nil
	case ctx.Err() == nil:
		return last, fmt.Errorf("rank 0: lost%s: %w", missing, err)
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return last, fmt.Errorf("rank 0: stopped answering%s: %w", missing, context.Cause(ctx))
	}
	return last, fmt.Errorf("%v: gave up%s: %w", v.hello(), missing, context.Cause(ctx))
}

// converse is await for as long as one connection lasts.
func (v *visit) converse(ctx context.Context, conn *wire.Conn, mine memberMessage) (rootMessage, error) {
	defer conn.Drop()
	conn.LimitSilence(v.patience())
	_ = conn.SendJSON(mine) // a root that has closed the connection may still have said why
	defer context.AfterFunc(ctx, func() {
		if !errors.Is(ctx.Err(), context.DeadlineExceeded) {
			conn.Close()
			return
		}
		conn.SetDeadline(time.Now().Add(answerLimit))
		_ = conn.SendJSON(memberMessage{GivingUp: true})
	})()
	for {
		var msg rootMessage
		if err := conn.ReceiveJSON(&msg); err != nil || msg.Failure != nil || msg.Secret != nil {
			return msg, err
		}
		v.missing = msg.Missing
		v.noteMissing(msg.Missing)
		v.Log.InfoContext(ctx, "waiting for ranks to start", "rank", v.Rank.Rank, "missing", msg.Missing)
	}
}
