package collective

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"structs"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/errmsg"
)

// ExpertOptions describe a mixture-of-experts layer. The first four have no default.
type ExpertOptions struct {
	// Experts counts those of all members: up to 65,536.
	Experts int
	// TopK is the number of choices of a token: up to 64.
	TopK int
	// Hidden is the number of values in a row: a multiple of 8, or of 128 for FP8, up to 131,072.
	Hidden int
	// Tokens is the most that a rank gives to one dispatch: up to 131,072.
	Tokens int
	// Capacity is the most assignments to one rank's experts, padding included. By default it is twice an even load, or
	// enough for all tokens to choose one expert if that is more, and the padding.
	Capacity int
	// Grouped gives each assignment its own row of Received, so that an expert's rows are contiguous.
	Grouped bool
	// Alignment pads each expert's rows with zeros to a multiple of itself, up to 1,024. It needs Grouped.
	Alignment int
	// Batches is how many batches can be in flight, each with buffers of its own: 1 by default, and up to 64.
	Batches int
	// Blocks is the most thread blocks that a call uses. It is never more than [Communicator.Lanes], which is the default.
	Blocks int
}

// These mirror experts.cuh.
type (
	layer struct {
		_                                             structs.HostLayout
		Window                                        devicehandle.Window
		Number, Identity                              uint64
		Batch, Batches                                uint32
		Experts, ExpertsPerRank, TopK, Hidden, Tokens uint32
		Capacity, ReceivedRows, Grouped, Alignment    uint32
		Outboxes, Boxes, Sources                      uint32
		SharedBuckets, Buckets                        uint32
		SpareBlocks                                   uint32
		ByTopK, ByExpertsPerRank, ByBlocks            uint64
		BoxBytes, Choices                             int

		Received, Scales, Outputs, Offsets, Counts, Rows, Weights, Origins, Summary int
		Members, Mates, Links, Progress, Common, Flags, Arrivals                    int
		FirstBox, RankCounts, BlockCounts, Counters                                 int
	}

	layerRequest struct {
		_                                 structs.HostLayout
		Rows, Scales, IDs, Weights, Route device.Ptr
		Count                             uint32
		Mode                              layerMode
		Allowed                           Allowance
		_                                 uint32
		Lifetimes                         [2][16]byte
	}

	layerMember struct {
		_         structs.HostLayout
		Base      device.Ptr
		Outbox, _ int32
	}

	boxLink struct {
		_           structs.HostLayout
		Member, Box int32
	}

	layerMode uint32
)

const (
	modeFloat8 layerMode = 1 << iota
	modeKeeps
	modeUnweighted
	modeReturnsWeights
	modeRouted
	modeSends
	modeReceives
	modeCasts
	modeCounted
)

const (
	unitBytes       = 16
	choiceBytes     = 32
	routeBytes      = 40
	blockStateBytes = 16
	commonBytes     = 32
	sharedCounters  = 4096
	scaledValues    = 128
)

func (o ExpertOptions) resolved(members, lanes int) (ExpertOptions, error) {
	if o.Alignment > 1 && !o.Grouped {
		return o, errmsg.BadArgumentf("the option alignment is %d, which needs the option grouped", o.Alignment)
	}
	o.Alignment, o.Batches, o.Blocks = cmp.Or(o.Alignment, 1), cmp.Or(o.Batches, 1), min(cmp.Or(o.Blocks, lanes), lanes)
	o.Capacity = cmp.Or(o.Capacity, max(2*o.TopK, members)*o.Tokens+ceil(o.Experts, members)*(o.Alignment-1))
	// The kernels count choices in 32 bits.
	for _, limit := range []struct {
		name        string
		value, most int
	}{
		{"experts", o.Experts, 1 << 16},
		{"top-k", o.TopK, 64},
		{"hidden", o.Hidden, 1 << 17},
		{"tokens", o.Tokens, min(1<<17, math.MaxInt32/members/max(o.TopK, 1))},
		{"alignment", o.Alignment, 1024},
		{"capacity", o.Capacity, math.MaxInt32},
		{"batches", o.Batches, 64},
		{"blocks", o.Blocks, lanes},
	} {
		if limit.value < 1 || limit.value > limit.most {
			return o, errmsg.BadArgumentf("the option %s is %d; use 1 to %d", limit.name, limit.value, limit.most)
		}
	}
	if o.Hidden%8 != 0 {
		return o, errmsg.BadArgumentf("the option hidden is %d; use a multiple of 8", o.Hidden)
	}
	if members > math.MaxInt16 {
		return o, errmsg.BadArgumentf("the team has %d members, and the limit is %d", members, math.MaxInt16)
	}
	return o, nil
}

func (o *ExpertOptions) describe() string {
	return fmt.Sprintf("experts %d, top-k %d, hidden %d, tokens %d, capacity %d, grouped %t, alignment %d, batches %d, blocks %d",
		o.Experts, o.TopK, o.Hidden, o.Tokens, o.Capacity, o.Grouped, o.Alignment, o.Batches, o.Blocks)
}

func (o *ExpertOptions) rowBytes() int { return 2 * o.Hidden }

// relayedBy returns the members whose tokens the member at an index of a domain relays, in the order of its inboxes.
func relayedBy(domains [][]int, domain, index int) (sources []int) {
	for other, members := range domains {
		for i := index; other != domain && i < len(members); i += len(domains[domain]) {
			sources = append(sources, members[i])
		}
	}
	return sources
}

// A seating is a rank's view of the domains.
type seating struct {
	members []layerMember // without their bases
	links   []boxLink
	// All members have as many boxes, and room for as many mates, as any needs. So their parts of the window are alike.
	outboxes, boxes, rails int
}

func newSeating(domains [][]int, rank int) seating {
	own := slices.IndexFunc(domains, func(members []int) bool { return slices.Contains(members, rank) })
	index := slices.Index(domains[own], rank)
	outbox := func(from, to int) int32 {
		if to > from {
			to--
		}
		return int32(to)
	}
	s := seating{members: make([]layerMember, len(slices.Concat(domains...))), outboxes: len(domains) - 1}
	domainOf := make([]int, len(s.members))
	for domain, members := range domains {
		s.boxes, s.rails = max(s.boxes, s.outboxes+len(relayedBy(domains, domain, 0))), max(s.rails, len(members))
		box := int32(-1)
		if relay := index % len(members); domain != own {
			box = outbox(own, domain)
			inbox := s.outboxes + slices.Index(relayedBy(domains, domain, relay), rank)
			s.links = append(s.links, boxLink{Member: int32(members[relay]), Box: int32(inbox)})
		}
		for _, member := range members {
			s.members[member].Outbox, domainOf[member] = box, domain
		}
	}
	for _, source := range relayedBy(domains, own, index) {
		s.links = append(s.links, boxLink{Member: int32(source), Box: outbox(domainOf[source], own)})
	}
	return s
}

// A windowPlan lays parts end to end.
type windowPlan struct {
	bytes int
	sizes map[int]int // by offset
}

func (p *windowPlan) take(bytes int) (offset int) {
	if offset = p.bytes; bytes >= page {
		offset = roundUp(offset, page)
	}
	p.sizes[offset], p.bytes = bytes, offset+roundUp(max(bytes, 1), line)
	return offset
}

// reciprocal returns a Divisor of experts.cuh.
func reciprocal(divisor int) uint64 { return uint64(ceil(1<<32, divisor)) }

// shape returns what all batches have in common.
func (o *ExpertOptions) shape(s *seating, p *windowPlan) layer {
	members := len(s.members)
	each, shared := ceil(o.Experts, members), roundUp(o.Experts+members+1, 2)
	record := o.rowBytes() + roundUp(4*o.TopK, unitBytes)
	l := layer{
		Batches: uint32(o.Batches), Experts: uint32(o.Experts), ExpertsPerRank: uint32(each), TopK: uint32(o.TopK),
		Hidden: uint32(o.Hidden), Tokens: uint32(o.Tokens),
		Capacity: uint32(o.Capacity), ReceivedRows: uint32(min(o.Capacity, members*o.Tokens)), Alignment: uint32(o.Alignment),
		Outboxes: uint32(s.outboxes), Boxes: uint32(s.boxes), Sources: uint32(len(s.links) - s.outboxes),
		SharedBuckets: uint32(shared), Buckets: uint32(shared + roundUp(s.outboxes, 2)),
		BoxBytes: roundUp(o.Tokens*(o.TopK*choiceBytes+record), line), Choices: roundUp(routeBytes+4*(2*each+s.boxes), choiceBytes),
		Members: p.take(members * int(unsafe.Sizeof(layerMember{}))), Mates: p.take(8 * s.rails), Links: p.take(8 * s.boxes),
	}
	if s.boxes > 0 && o.Blocks > 1 {
		l.SpareBlocks = 1
	}
	l.ByTopK, l.ByExpertsPerRank, l.ByBlocks = reciprocal(o.TopK), reciprocal(each), reciprocal(o.Blocks-int(l.SpareBlocks))
	if o.Grouped {
		l.Grouped, l.ReceivedRows = 1, l.Capacity
	}
	return l
}

func (l *layer) handleBytes() int {
	return l.Choices + int(1+l.Boxes-l.Outboxes)*int(l.Tokens)*int(l.TopK)*choiceBytes
}

// layOut adds the parts of one batch.
func (o *ExpertOptions) layOut(l *layer, s *seating, p *windowPlan) {
	rows, each, buckets, members := int(l.ReceivedRows), int(l.ExpertsPerRank), int(l.Buckets), len(s.members)
	l.Received, l.Scales = p.take(rows*o.rowBytes()), p.take(4*rows*ceil(o.Hidden, scaledValues))
	l.Outputs, l.Offsets, l.Counts = p.take(o.Capacity*o.rowBytes()), p.take(4*(each+1)), p.take(4*each)
	l.Rows, l.Weights, l.Origins = p.take(4*o.Capacity), p.take(4*o.Capacity), p.take(o.Capacity*int(unsafe.Sizeof(Origin{})))
	l.Summary, l.Progress, l.Common = p.take(int(unsafe.Sizeof(Routing{}))), p.take(o.Blocks*blockStateBytes), p.take(commonBytes)
	l.Flags, l.Arrivals, l.FirstBox = p.take(2*8*o.Blocks*s.rails), p.take(2*8*s.boxes), p.take(2*s.boxes*l.BoxBytes)
	l.RankCounts, l.BlockCounts = p.take(8*members*int(l.SharedBuckets)), p.take(8*o.Blocks*buckets)
	if counters := 2*buckets + members; counters > sharedCounters {
		l.Counters = p.take(4 * o.Blocks * counters)
	}
}
