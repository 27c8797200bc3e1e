package collective

import (
	"math/rand/v2"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/abitest"
)

// namesake claims that T's fields have the same names in C++, in snake case.
func namesake[T any](cType string) abitest.Claim {
	var names []string
	for field := range reflect.TypeFor[T]().Fields() {
		if field.Name != "_" {
			names = append(names, field.Name, strings.ToLower(regexp.MustCompile("([a-z])([A-Z])").ReplaceAllString(field.Name, "${1}_$2")))
		}
	}
	return abitest.Struct[T](cType, names...)
}

func TestTheCompilerAgreesOnALayer(t *testing.T) {
	header := abitest.Header{
		Include: []string{"experts.cuh"}, Dirs: []string{".", "../devicehandle/include"},
		Prelude: "using namespace multipeer::collective::experts;",
	}
	abitest.Check(t, header,
		namesake[layer]("Layer"), namesake[layerRequest]("Request"), namesake[layerMember]("Member"), namesake[boxLink]("Link"),
		namesake[Routing]("Summary"), namesake[Origin]("Origin"),
		abitest.Const("sizeof(Unit)", unitBytes), abitest.Const("sizeof(Choice)", choiceBytes), abitest.Const("sizeof(Route)", routeBytes),
		abitest.Const("sizeof(Progress)", blockStateBytes), abitest.Const("sizeof(Common)", commonBytes),
		abitest.Const("kSharedCounters", sharedCounters), abitest.Const("kScaled", scaledValues),
		abitest.Const("kFailedRouting", FailedRouting), abitest.Const("kUnpairedCalls", UnpairedCalls),
		abitest.Const("kFloat8", modeFloat8), abitest.Const("kKeeps", modeKeeps), abitest.Const("kUnweighted", modeUnweighted),
		abitest.Const("kReturnsWeights", modeReturnsWeights), abitest.Const("kRouted", modeRouted), abitest.Const("kSends", modeSends),
		abitest.Const("kReceives", modeReceives), abitest.Const("kCasts", modeCasts), abitest.Const("kCounted", modeCounted),
	)
}

func TestEachRankHasOneBoxInEachOtherDomain(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 50 {
		domains := make([][]int, 1+random.IntN(4))
		members := len(domains) + random.IntN(9)
		domainOf := make([]int, members)
		for i, rank := range random.Perm(members) {
			if domainOf[rank] = i; i >= len(domains) {
				domainOf[rank] = random.IntN(len(domains))
			}
			domains[domainOf[rank]] = append(domains[domainOf[rank]], rank)
		}
		for rank := range members {
			mine := newSeating(domains, rank)
			require.LessOrEqual(t, len(mine.links), mine.boxes)
			for box, link := range mine.links {
				theirs := newSeating(domains, int(link.Member))
				require.Equal(t, boxLink{Member: int32(rank), Box: int32(box)}, theirs.links[link.Box], domains)
				require.Equal(t, mine.boxes, theirs.boxes)
			}
			for member, seat := range mine.members {
				relay := rank
				if seat.Outbox >= 0 {
					relay = int(mine.links[seat.Outbox].Member)
				}
				require.True(t, slices.Contains(domains[domainOf[member]], relay), domains)
			}
		}
	}
}

func TestLargePartsOfALayerStartOnAPage(t *testing.T) {
	random, plan := rand.New(rand.NewPCG(2, 2)), windowPlan{sizes: map[int]int{}}
	for end := 0; end < 1<<20; {
		bytes := random.IntN(3 * page / 2)
		offset := plan.take(bytes)
		require.GreaterOrEqual(t, offset, end)
		if end = offset + bytes; bytes >= page {
			require.Zero(t, offset%page)
		}
	}
}
