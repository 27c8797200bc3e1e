package grow

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/wire"
)

const (
	theSponsor = "the rank that gave the ticket"
	// cutGrace lets the news of why a sponsor has given up arrive first.
	cutGrace = time.Second
)

// A Joiner is a new rank's bootstrap of the grown job.
type Joiner struct {
	place place
	line  *line
	cut   chan struct{} // closed when the line has ended
}

// Enter waits at a door until the job admits this process, and reads the job's [Member.Settings] into settings. The timeout
// is for reaching the door, which it does again if its connection is cut.
func Enter(ctx context.Context, text string, rank int, timeout time.Duration, settings any) (*Joiner, error) {
	t, err := parseTicket(text)
	if err != nil {
		return nil, errmsg.BadArgument(err)
	}
	for reached := time.Now(); ; time.Sleep(longestPause) {
		dialing, cancel := context.WithDeadline(ctx, reached.Add(timeout))
		conn, err := wire.Dial(dialing, t.door.Strings(), t.secret[:], struct{}{}, new(struct{}))
		expired := dialing.Err() != nil
		if cancel(); err != nil && (expired || !wire.Interrupted(err)) {
			return nil, fmt.Errorf("cannot reach %s, which may have closed or died: %w", theSponsor, err)
		} else if err != nil {
			continue
		}
		conn.LimitSilence(timeout)
		if j, err := awaitPlace(ctx, conn, rank, settings); !errors.Is(err, errCut) {
			return j, err
		}
		reached = time.Now()
	}
}

func awaitPlace(ctx context.Context, conn *wire.Conn, rank int, settings any) (*Joiner, error) {
	j := &Joiner{line: newLine(conn), place: place{Settings: settings}, cut: make(chan struct{})}
	go func() {
		defer close(j.cut)
		j.line.read()
	}()
	_ = conn.SendJSON(wish{Rank: rank, Host: errmsg.Host(), From: conn.LocalAddr()}) // receive finds a broken connection
	if err := j.line.receive(ctx, theSponsor, &j.place); err != nil {
		_ = j.Close()
		return nil, fmt.Errorf("the job has not called Grow for it: %w", err)
	}
	return j, nil
}

// WhileWanted returns a context that ends when the sponsor has died or given up. The old ranks may then never connect, and
// nothing else would tell the joiner.
func (j *Joiner) WhileWanted(ctx context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-j.cut:
		case <-ctx.Done():
		}
		select {
		case <-time.After(cutGrace):
			cancel(fmt.Errorf("%s %w", theSponsor, errCut))
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// Rank returns the number that the job has given.
func (j *Joiner) Rank() int { return j.place.Rank }

// Size counts old and new ranks.
func (j *Joiner) Size() int { return j.place.Size }

// LocalRank returns the ordinal of a GPU that no other rank of this host has.
func (j *Joiner) LocalRank() int { return j.place.LocalRank }

// ProvenAddrs returns the address from which the door was reached.
func (j *Joiner) ProvenAddrs() []netip.Addr {
	if j.place.OneHost {
		return []netip.Addr{wire.Loopback}
	}
	return forOtherHosts([]netip.Addr{j.line.conn.LocalAddr()})
}

// AllGather returns every rank's bytes.
func (j *Joiner) AllGather(ctx context.Context, mine []byte) (all [][]byte, err error) {
	j.line.send(mine, nil)
	err = j.line.receive(ctx, theSponsor, &all)
	return all, err
}

// Commit is the joiner's part in [Sponsor.Commit].
func (j *Joiner) Commit(ctx context.Context, localErr error) error {
	if localErr != nil {
		j.line.send(nil, localErr)
		return localErr
	}
	_, err := j.AllGather(ctx, nil)
	return err
}

// Close ends the connection to the sponsor.
func (j *Joiner) Close() error {
	j.line.conn.Close()
	<-j.cut
	return nil
}
