package collective

import (
	"math/bits"
	"slices"
	"structs"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/layout"
)

// workspace and domainTable mirror multipeer/collective/workspace.cuh, which describes the window.
type workspace struct {
	_                           structs.HostLayout
	Team                        devicehandle.Handle
	Window                      devicehandle.Window
	LanesOffset, LaneBytes      uint32
	SmallBytes, StageBytes      uint32
	OneStepBytes, Domains       uint32
	Lanes, Mates, Index, Traits uint16
}

type domainTable struct {
	_                               structs.HostLayout
	Channels                        devicehandle.Handle
	Own, Members                    int32
	Rails, MessageBytes, BlockBytes uint32
	_                               uint32
}

// The traits.
const (
	readsMates = 1 << iota
	switchSums
)

const (
	line        = 128  // bytes on which the parts of a lane, and the shares of blocks, start
	page        = 4096 // and on which large ranges do: a GPU writes them a tenth slower from just any line
	rows        = 3    // of a lane
	headerBytes = 128  // before the piece in a slot
	countsBytes = 88   // for each member

	// Each member needs slots for every other member's packets, of four times their data. So the limit for that data shrinks
	// as the domain grows.
	maxSmallBytes = 16 << 10
	slotsBytes    = 512 << 10

	leastStageBytes = 256 << 10
	inFlightBytes   = 2 << 20 // to one peer: a lane waits for each of its messages, so fewer lanes have longer ones
	maxQuickMates   = 8
	radix           = 4 // of the passes along a rail
)

func roundUp(n, unit int) int { return ceil(n, unit) * unit }
func ceil(n, unit int) int    { return (n + unit - 1) / unit }

// A geometry holds the sizes that all members of a team share.
type geometry struct {
	members, domains int
	rails            int // the size of the largest domain
	smallBytes       int // the most that a lane sends a mate in packets; 0 across domains
	stageBytes       int
	// Across domains: the most data in a message, and the largest block of a pass.
	messageBytes, blockBytes int
}

// newGeometry gives a narrow communicator a smaller stage and shorter messages.
func newGeometry(members, domains, rails, lanes int, narrow bool) geometry {
	stage, inFlight := leastStageBytes, inFlightBytes
	if narrow {
		stage, inFlight = stage/2, inFlight/4
	}
	message := min(inFlight>>bits.Len(uint(min(lanes, lanesAcross)-1)), inFlight/2)
	g := geometry{members: members, domains: domains, rails: rails, stageBytes: roundUp(max(stage, 256*rails, 32*members), 512)}
	if domains == 1 {
		g.smallBytes = min(max(slotsBytes/(4*members)/line*line, line), maxSmallBytes)
		return g
	}
	blocks := ceil(domains, radix) // in one message
	for distance := 1; distance < domains; distance *= radix {
		blocks = max(blocks, min(distance, domains-distance))
	}
	// A block must hold the signatures of a whole domain.
	g.messageBytes = max(message, roundUp(blocks*16*rails, 1024))
	if g.blockBytes = g.messageBytes / blocks / line * line; g.blockBytes < 16*rails {
		g.blockBytes = 16 * rails
	}
	return g
}

// workspace lays out the lanes of a domain of that many mates. The handles are left to the caller.
func (g geometry) workspace(mates, lanes int) workspace {
	tables, work := roundUp(12*mates, 16), g.stageBytes/4
	if g.domains > 1 {
		tables += int(unsafe.Sizeof(domainTable{})) + 12*g.members + 4*(g.domains+1)
		work = (3*radix-1)*g.messageBytes + (2*radix-1)*line
	}
	lane := 2*line + roundUp(8*rows*mates, line) + 4*mates*(headerBytes+g.smallBytes) + g.stageBytes + g.stageBytes/2 +
		roundUp(countsBytes*g.members, line) + work
	return workspace{
		LanesOffset: uint32(roundUp(tables, line)), LaneBytes: uint32(lane), SmallBytes: uint32(g.smallBytes), StageBytes: uint32(g.stageBytes),
		Domains: uint32(g.domains), Lanes: uint16(lanes), Mates: uint16(mates),
	}
}

// lanesEnd returns the offset after the last lane.
func (w *workspace) lanesEnd() int { return int(w.LanesOffset) + int(w.Lanes)*int(w.LaneBytes) }

// matesTable returns the start of the window, given each mate's rank in the job and its part as mapped here.
func matesTable(worlds []int32, bases []device.Ptr) []byte {
	table := slices.Concat(layout.Bytes(bases...), layout.Bytes(worlds...))
	return append(table, make([]byte, -len(table)&15)...)
}

// domainsTable returns what follows that across domains.
func (g geometry) domainsTable(domains [][]int, own int, channels devicehandle.Handle) []byte {
	seats, byDomain, starts := make([][2]int32, g.members), make([]int32, 0, g.members), []int32{0}
	for domain, group := range domains {
		for index, member := range group {
			seats[member], byDomain = [2]int32{int32(domain), int32(index)}, append(byDomain, int32(member))
		}
		starts = append(starts, int32(len(byDomain)))
	}
	table := domainTable{
		Channels: channels, Own: int32(own), Members: int32(g.members),
		Rails: uint32(g.rails), MessageBytes: uint32(g.messageBytes), BlockBytes: uint32(g.blockBytes),
	}
	return slices.Concat(layout.Bytes(table), layout.Bytes(seats...), layout.Bytes(byDomain...), layout.Bytes(starts...))
}
