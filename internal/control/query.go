package control

// This file lets one rank ask another a question over a direct connection. A query needs no third rank, so it still works
// when the job has failed, or when ranks that have left have cut the mesh apart. A healthy job makes no queries.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"

	"github.com/multipeer/multipeer/internal/wire"
)

// A topic is what a query asks for.
type topic string

// A rank answers topicStatus, topicRegroup and topicWitness by itself. For every other topic, the asker waits until the rank has published an answer.
const (
	topicStatus  topic = "status"
	topicStopped topic = "stopped" // the rank has called AwaitStopped
	topicRegroup topic = "regroup" // the two ranks swap their states in the search for survivors
	topicWitness topic = "witness" // the rank tries to reach a host for the asker
	topicBlock   topic = "block"   // with a group's name: a survivor's part of their all-gather
	topicBlocks  topic = "blocks"  // with a group's name: the leader's result of that all-gather
)

// longestQuery, in timeouts, is how long a rank keeps an asker waiting. The asker's own deadline should come first.
const longestQuery = 2

// ask reads another rank's answer into what answer points to, unless that is nil. If the rank has published an error, ask
// returns it as a [*StepError].
func (p *Plane) ask(ctx context.Context, rank int, about topic, answer any) error {
	conn, err := p.dialDirect(ctx, rank, request{Topic: about})
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Swap(nil, answer)
}

// answer is the other end of ask. It ignores errors, because the asker acts on them.
func (p *Plane) answer(ctx context.Context, conn *PairConn, about topic) {
	switch about {
	case topicStatus:
		_ = conn.Swap(p.status(), nil)
	case topicRegroup:
		_ = p.regrouping.swapStates(conn)
	case topicWitness:
		p.bearWitness(ctx, conn)
	default:
		select {
		case <-p.answers.to(about).ready:
			a := p.answers.to(about)
			_ = conn.Agree(a.value, nil, a.err)
		case <-ctx.Done():
		}
	}
}

// isGone reports whether an error of ask shows that the rank has closed its listener or died. After any other error the rank
// may be frozen, cut off or slow.
func isGone(err error) bool {
	signs := []error{syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF, io.ErrUnexpectedEOF, wire.ErrForeign, wire.ErrRefused, wire.ErrVersion}
	return slices.ContainsFunc(signs, func(sign error) bool { return errors.Is(err, sign) })
}

func lacksDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func noDescriptors(cause error) error {
	return fmt.Errorf("it has no descriptor left (%w); raise the limit of open files with ulimit -n", cause)
}

// answers holds an answer for each topic that the rank has published or been asked about.
type answers struct{ byTopic sync.Map }

type answer struct {
	once  sync.Once
	ready chan struct{} // closed when value and err are set
	value any
	err   error
}

func (a *answers) to(about topic) *answer {
	found, _ := a.byTopic.LoadOrStore(about, &answer{ready: make(chan struct{})})
	return found.(*answer)
}

// publish sets the answer to a topic. Only the first counts.
func (a *answers) publish(about topic, value any, err error) {
	slot := a.to(about)
	slot.once.Do(func() {
		slot.value, slot.err = value, err
		close(slot.ready)
	})
}
