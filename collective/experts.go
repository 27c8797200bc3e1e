package collective

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/prebuilt"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/transport"
)

//go:generate ../internal/backend/prebuilt/generate.sh experts.cu sm_80 cubins

var (
	//go:embed ptx/experts.sm_80.ptx
	expertsPTX []byte

	expertsCode = prebuilt.Code{SM80: expertsPTX, Cubins: cubins, Name: "experts"}
)

// Experts moves the tokens of a mixture-of-experts layer to their experts and back. The experts are divided
// among the members in equal consecutive runs, the last of which may be short.
//
// A layer is three steps on one stream, none of which involves the host:
//
//  1. [ExpertBatch.Dispatch] fills Received, Offsets and Rows.
//  2. The caller's kernels run local expert i on assignments Offsets[i] to Offsets[i+1]-1. Assignment a
//     takes row Rows[a] of Received, and gives row a of Outputs.
//  3. [ExpertBatch.Combine] sums each token's outputs by their weights.
//
// These count among the communicator's calls.
type Experts struct {
	// The first of Batches, whose windows and calls are thus the layer's too.
	*ExpertBatch
	// Batches can be in flight at the same time.
	Batches []*ExpertBatch

	comm              *Communicator
	options           ExpertOptions
	dispatch, combine *device.Kernel
	window            *transport.Window
	allowed           atomic.Uint32
	closed            atomic.Bool
}

// An Allowance is a set of cases that a layer's caller handles itself, so that they do not fail the transport.
type Allowance uint32

const (
	// FailedRouting lets the transport outlive a batch that exceeds the capacity, or has an id that is no
	// expert's. The caller must then read [Routing]. Another dispatch may follow, or a combine, which gives NaN.
	FailedRouting Allowance = 1 << iota
	// UnpairedCalls lets a dispatch follow a dispatch, whose tokens it replaces, and a combine follow a combine. Calls
	// that are given a handle may always do so.
	UnpairedCalls
)

// Allow sets what is allowed in the calls that are queued or captured from now on. At first nothing is.
func (e *Experts) Allow(allowed Allowance) error {
	if allowed&^(FailedRouting|UnpairedCalls) != 0 {
		return errmsg.BadArgumentf("cannot allow %d; give failed routing (1), unpaired calls (2), both or none", allowed)
	}
	e.allowed.Store(uint32(allowed))
	return nil
}

// NewExperts makes the buffers of a layer. It is collective over the communicator's members, who must give
// the same options, and an error on one is an error on all.
func NewExperts(ctx context.Context, c *Communicator, o ExpertOptions) (*Experts, error) {
	if c == nil {
		return nil, errmsg.BadArgumentf("the experts need a communicator")
	}
	e := &Experts{comm: c}
	if err := e.open(ctx, o); err != nil {
		_ = e.Close(ctx) // what it cannot free goes with the transport
		return nil, fmt.Errorf("cannot set up the experts: %w", err)
	}
	return e, nil
}

func (e *Experts) open(ctx context.Context, o ExpertOptions) (err error) {
	team := e.comm.Team()
	if e.options, err = o.resolved(team.Size(), e.comm.Lanes()); err == nil {
		err = e.load(team.Transport().Device())
	}
	options, err := transport.AgreeIn(ctx, team, e.options, err)
	if err != nil {
		return err
	}
	for member, theirs := range options {
		if rank := team.ToWorld(member); theirs != e.options {
			err = errmsg.BadArgumentf("its options are (%s) and rank %d's are (%s); all members must give the same", e.options.describe(), rank, theirs.describe())
		}
	}
	if _, err = transport.AgreeIn(ctx, team, true, err); err != nil {
		return err
	}

	seats, plan := newSeating(e.comm.team.Domains(), team.Rank()), windowPlan{sizes: map[int]int{}}
	shape, handles := e.options.shape(&seats, &plan), make([]int, e.options.Batches)
	shape.Number, shape.Identity = e.comm.layers.Add(1), rand.Uint64()|1
	for i := range handles {
		b := &ExpertBatch{experts: e, layer: shape}
		e.options.layOut(&b.layer, &seats, &plan)
		b.layer.Batch, handles[i], e.Batches = uint32(i), plan.take(shape.handleBytes()), append(e.Batches, b)
	}
	if e.window, err = team.NewWindow(ctx, plan.bytes); err != nil {
		return err
	}
	e.ExpertBatch = e.Batches[0]
	for i, b := range e.Batches {
		err = errors.Join(err, b.bind(&plan, handles[i]))
	}
	_, err = transport.AgreeIn(ctx, team, true, errors.Join(err, e.writeTables(&seats)))
	return err
}

func (e *Experts) networked() bool { return e.comm.arg.Domains > 1 }

func (e *Experts) load(dev *device.Device) (err error) {
	if err := e.comm.Err(); err != nil {
		return err
	}
	module, err := expertsCode.Shared(dev)
	if err != nil {
		return fmt.Errorf("cannot load its kernels: %w", err)
	}
	reach := "within"
	if e.networked() {
		reach = "across"
	}
	if e.dispatch, err = module.Kernel("mp_layer_dispatch_" + reach); err == nil {
		e.combine, err = module.Kernel("mp_layer_combine_" + reach)
	}
	return err
}

func (e *Experts) writeTables(s *seating) (err error) {
	team, bases := e.comm.team, make([]device.Ptr, len(e.comm.mates))
	for i, member := range e.comm.mates {
		bases[i] = e.window.PeerPtr(team.ToWorld(member))
		s.members[member].Base = bases[i]
	}
	for offset, table := range map[int][]byte{
		e.layer.Members: layout.Bytes(s.members...), e.layer.Mates: layout.Bytes(bases...), e.layer.Links: layout.Bytes(s.links...),
	} {
		err = errors.Join(err, team.Transport().Device().Write(e.window.Ptr().Add(offset), table))
	}
	return err
}

// Local returns the first of this rank's experts, and how many it has.
func (e *Experts) Local() (first, count int) {
	each := int(e.layer.ExpertsPerRank)
	first = min(e.comm.team.Rank()*each, e.options.Experts)
	return first, min(each, e.options.Experts-first)
}

// HandleBytes returns the size of a routing handle: see [Tokens.Handle].
func (e *Experts) HandleBytes() int { return e.layer.handleBytes() }

// Close frees the buffers. It waits, and is collective, as [Communicator.Close] is.
func (e *Experts) Close(ctx context.Context) error {
	if e.closed.Swap(true) || e.window == nil {
		return nil
	}
	err := e.window.Free(ctx)
	e.closed.Store(err == nil) // a refusal, as for an array that is left, changes nothing
	return err
}
