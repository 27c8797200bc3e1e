package health

import (
	"fmt"
	"slices"
	"strings"

	"github.com/multipeer/multipeer/internal/layout"
)

// A misuse is a wrong use of a communicator, which a kernel has found. It is the first word of the fault's
// details. multipeer/collective/mistake.cuh says what the other words mean.
type misuse uint64

const (
	callsDiffer misuse = iota
	laneInUse
	outputTooShort
	inputTooShort
	overCapacity
	noSuchExpert
	secondDispatch
	noDispatch
	sizesDiffer
	messagesInUse
)

// explainMisuse says what the rank at fault has done. The text follows a prefix such as "rank 3 (node-b): ".
func explainMisuse(rank int, details *layout.Details) string {
	const (
		noRoom   = "; make it longer, or give the call a status (in a kernel, use a lenient lane) and handle no_room"
		routing  = ", or allow failed routing and read the routing's status"
		unpaired = "; follow each dispatch with one combine, or allow unpaired calls"
	)
	first, second := details[1], details[2]
	switch misuse(details[0]) {
	case callsDiffer:
		return explainDifferingCalls(rank, int(first), int(second), readCallGroups(details[3:]))
	case laneInUse:
		return fmt.Sprintf("made two calls at once on lane %d of a communicator; "+
			"order its kernels, graphs and stream calls one after another, or give each a communicator", first)
	case outputTooShort:
		return fmt.Sprintf("has no room in its output for the %d elements that an all_to_all_v sends it"+noRoom, first)
	case inputTooShort:
		return fmt.Sprintf("told an all_to_all_v to send %d elements, which is more than its input holds"+noRoom, first)
	case overCapacity:
		return fmt.Sprintf("its experts were chosen %d times in one dispatch, and the layer's capacity is %d; raise the capacity"+routing, first, second)
	case noSuchExpert:
		return fmt.Sprintf("gave a dispatch ids that are no expert's (%d of them); use 0 to %d, or -1 to mask a choice"+routing, first, second-1)
	case secondDispatch:
		return "made a second dispatch before the combine of the first" + unpaired
	case noDispatch:
		return "made a combine with no dispatch before it" + unpaired
	case sizesDiffer:
		return fmt.Sprintf("sent %d bytes to rank %d, which expected %d", first, details[3], second)
	case messagesInUse:
		return "made two calls at once that share a peer or a long list of messages; order its graphs and stream calls one after another"
	}
	return fmt.Sprintf("made mistake %d in a collective", details[0])
}

// A callGroup is the members of a communicator that made the same call.
type callGroup struct {
	call    signature
	members int
	ranks   []int // ascending, in the job's numbers; the kernel may have had no room for all
}

func readCallGroups(words []uint64) (groups []callGroup) {
	const groupWords = 15
	for ; len(words) >= groupWords && words[2] != 0; words = words[groupWords:] {
		g := callGroup{call: signature{count: words[0], form: words[1]}, members: int(words[2])}
		for _, run := range words[3:groupWords] {
			first, count := int(uint32(run)), int(run>>32)
			for i := range count {
				g.ranks = append(g.ranks, first+i)
			}
		}
		slices.Sort(g.ranks)
		groups = append(groups, g)
	}
	return groups
}

// explainDifferingCalls takes the largest group first, and the group of the rank at fault second.
func explainDifferingCalls(rank, lane, members int, groups []callGroup) string {
	most, odd := groups[0], groups[1]
	mixed := slices.ContainsFunc(groups, func(g callGroup) bool { return g.call.onStream() != most.call.onStream() })
	called := func(g callGroup) string {
		switch {
		case !mixed:
			return "called " + g.call.String()
		case g.call.onStream():
			return "called " + g.call.String() + " on a stream"
		}
		return "called " + g.call.String() + " in a kernel"
	}
	text := called(odd)
	if odd.members > 1 {
		text += ", as did " + listRanks(slices.DeleteFunc(odd.ranks, func(r int) bool { return r == rank }), odd.members-1)
	}
	text += fmt.Sprintf(", but %s %s", listRanks(most.ranks, most.members), called(most))
	members -= most.members + odd.members
	var others strings.Builder
	for _, g := range groups[2:] {
		fmt.Fprintf(&others, ", and %s %s", listRanks(g.ranks, g.members), called(g))
		members -= g.members
	}
	text += others.String()
	if members > 0 {
		text += fmt.Sprintf(", and %d more made yet other calls", members)
	}
	if !mixed && !most.call.onStream() {
		text += fmt.Sprintf(", on lane %d in their kernels", lane)
	}
	if odd.members == most.members {
		text += "; it is a tie, so either side may be at fault"
	}
	return text
}

// listRanks returns "rank 1", "ranks 0-2, 5" or "ranks 0, 2 and 40 more", for ascending ranks out of count.
func listRanks(ranks []int, count int) string {
	var runs []string
	for rest := ranks; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n] == rest[0]+n {
			n++
		}
		if n == 1 {
			runs = append(runs, fmt.Sprint(rest[0]))
		} else {
			runs = append(runs, fmt.Sprintf("%d-%d", rest[0], rest[n-1]))
		}
		rest = rest[n:]
	}
	switch list := strings.Join(runs, ", "); {
	case count > len(ranks):
		return fmt.Sprintf("ranks %s and %d more", list, count-len(ranks))
	case count > 1:
		return "ranks " + list
	default:
		return "rank " + list
	}
}

// A signature describes a collective call. multipeer/collective/signature.cuh defines its bits.
type signature struct{ count, form uint64 }

func (s signature) field(lowest, bits int) uint64 { return s.form >> lowest & (1<<bits - 1) }

func (s signature) onStream() bool { return s.field(5, 1) != 0 }

func (s signature) String() string {
	kind := nameOf(s.field(0, 5), "barrier", "broadcast", "all_gather", "all_to_all", "all_to_all_v", "all_reduce", "reduce_scatter",
		"dispatch", "combine", "reduce", "gather", "scatter", "all_to_all_sized")
	reduction := fmt.Sprintf("%s, %d x %s", nameOf(s.field(11, 5), "sum", "min", "max", "prod", "avg", "band", "bor", "bxor", "scaled sum"), s.count,
		nameOf(s.field(6, 5), "float32", "float16", "bfloat16", "int32", "int64", "float64", "int8", "uint8", "uint32", "uint64", "float8_e4m3", "float8_e5m2"))
	switch kind {
	case "barrier", "all_to_all_sized":
		return kind + "()"
	case "broadcast", "gather", "scatter":
		return fmt.Sprintf("%s(%d bytes, root %d)", kind, s.count, s.field(16, 48))
	case "reduce":
		return fmt.Sprintf("reduce(%s, root %d)", reduction, s.field(16, 48))
	case "all_to_all_v":
		if parts := s.field(40, 24); parts > 1 {
			return fmt.Sprintf("all_to_all_v(elements of %d bytes, part %d of %d)", s.count, s.field(16, 24), parts)
		}
		return fmt.Sprintf("all_to_all_v(elements of %d bytes)", s.count)
	case "all_reduce", "reduce_scatter":
		return fmt.Sprintf("%s(%s)", kind, reduction)
	case "dispatch", "combine":
		return fmt.Sprintf("%s(layer %d%s)", kind, s.count, s.expertsMode())
	}
	return fmt.Sprintf("%s(%d bytes)", kind, s.count)
}

// expertsMode lists how a call of the experts differs from the plainest. collective/experts_exchange.cuh defines its bits.
func (s signature) expertsMode() string {
	var text strings.Builder
	if batch := s.field(24, 8); batch != 0 {
		fmt.Fprint(&text, ", batch ", batch)
	}
	for bit, name := range []string{"fp8", "a handle", "unweighted", "returning weights", "routed"} {
		if s.field(16+bit, 1) != 0 {
			text.WriteString(", " + name)
		}
	}
	if serial := s.field(32, 32); serial != 0 {
		fmt.Fprint(&text, ", routing ", serial)
	}
	return text.String()
}

func nameOf(number uint64, names ...string) string {
	if number < uint64(len(names)) {
		return names[number]
	}
	return fmt.Sprint("number ", number)
}
