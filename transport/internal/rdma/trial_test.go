package rdma_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/testkit/stubnic"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
	"github.com/multipeer/multipeer/topology"
)

// trialsOf counts the trials that the ranks of a node have made.
func trialsOf(n node) int {
	return len(slices.DeleteFunc(n.nics.Paths(), func(path string) bool { return !strings.Contains(path, "timeout=16") }))
}

// Of its 23 peers, a rank tries at most 18 before the outcomes are shared.
func TestTrialsOfSomePairsSettleAll(t *testing.T) {
	testenv.FullRunOnly(t)
	const ranks, cutOff, oneDead = 24, 5, 14
	three := newNodes(t, 3)
	nodes := slices.Repeat(three[:1], ranks)
	nodes[cutOff], nodes[oneDead] = three[1], three[2]
	nodes[cutOff].nics.Give(stubnic.All, stubnic.CutOff)
	nodes[oneDead].nics.Give("mlx5_0", stubnic.CutOff)
	const alone = 0
	nodes[alone] = newNodes(t, 1)[0]
	runUsers(t, nodes, smallConfig(ibgda.Options{}, topology.Verbs, topology.TCP), func(u *user) {
		me := u.Rank.Rank
		for _, peer := range u.others() {
			if me == cutOff || peer == cutOff {
				require.Equal(u, topology.TCP, u.t.Type(peer))
				assert.Contains(u, u.t.Reason(peer), "does not answer")
				continue
			}
			require.Equal(u, topology.Verbs, u.t.Type(peer))
			rail := u.t.Verbs().Rails(peer)[0]
			assert.Equal(u, []bool{me == oneDead, peer == oneDead}, []bool{rail.NIC.Name == "mlx5_1", rail.PeerNIC.Name == "mlx5_1"})
		}
		if me == alone {
			// Those are ranks 1 to 8, 12, 13, and 16 to 23. Rank 5 takes up to three more, and the link to itself one.
			assert.LessOrEqual(u, trialsOf(u.node), 18+3+1)
		}
		// Ranks that are ten apart have made no trial.
		u.do(u.sendCall((me+10)%ranks, 0, 1000))
		u.recv((me+ranks-10)%ranks, 0, 1000)
		u.Barrier()
	})
}

func TestAPairOfPortsNeedsOneTrial(t *testing.T) {
	eachKind(t, func(g *rig) {
		require.NoError(g, g.connect())
		for i, r := range g.ranks {
			require.NoError(g, r.link.Close())
			var err error
			r.link, err = r.network.NewLink(new(g.route(i, 1-i)))
			require.NoError(g, err)
		}
		require.NoError(g, g.join())
		assert.Equal(g, 1, trialsOf(node{nics: g.ranks[0].nics}))
		g.verify()
	})
}
