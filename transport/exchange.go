package transport

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/nvl"
	"github.com/multipeer/multipeer/self"
	"github.com/multipeer/multipeer/topology"
)

// Exchange connects this rank to its peers. It is collective, and when it returns on one rank, that
// rank's kernels may use every connected peer. A second call does nothing.
//
// Each mapped pair writes and reads through its mapping. A pair that fails is demoted to the network
// on both ends, with a warning: see [MultiPeerTransport.Demotions]. No network transport exists
// yet, so such pairs stay unconnected; that is an error only where a rank's settings insist on a
// transport.
//
// After an error the transport has failed, on all ranks, and only needs closing.
func (t *MultiPeerTransport) Exchange(ctx context.Context) error {
	return t.collective(ctx, t.config.Timeout, func(ctx context.Context) error {
		if t.view.Load().exchanged {
			return nil
		}
		v, err := t.connect(ctx)
		if err != nil {
			t.health.poll() // a verdict says more
			t.health.fail(err)
			return err
		}
		t.view.Store(v)
		t.announce(v)
		return nil
	})
}

func (t *MultiPeerTransport) connect(ctx context.Context) (*view, error) {
	v := &view{plan: t.view.Load().plan, exchanged: true}
	var own subtransport.Connector
	v.self, own = self.New(&t.job)
	v.nvl, t.mapper = nvl.New(&t.job, t.config.Sharing)
	t.connectors = []subtransport.Connector{own, t.mapper}
	v.subs = []SubTransport{v.self, v.nvl}

	// Self needs no other rank, so its error waits for the last step to tell them.
	_, localErr := own.Connect(ctx, v.plan)
	for _, c := range t.connectors[1:] {
		demotions, err := c.Connect(ctx, v.plan)
		if err != nil {
			return nil, err
		}
		v.plan, v.demotions = v.plan.Demote(demotions...), append(v.demotions, demotions...)
	}
	v.nvlRanks = v.nvl.Ranks()
	if localErr == nil {
		localErr = t.emit(v)
	}
	return v, t.job.Plane.Agree(ctx, "Exchange", localErr)
}

// emit checks the outcome against the settings, and writes it where kernels read it.
func (t *MultiPeerTransport) emit(v *view) error {
	peers := make([]layout.Peer, t.Size())
	for rank := range peers {
		pair := v.plan.Pair(t.job.Rank, rank)
		peers[rank] = layout.Peer{Type: peerTypes[pair.Transport], NVLRank: int32(v.nvl.LocalRank(rank)), NativeAtomics: pair.Atomics}
	}
	for _, c := range t.connectors {
		c.Fill(peers)
	}
	v.connected = make([]bool, len(peers))
	for rank := range peers {
		v.connected[rank] = peers[rank].Inbox != 0
	}
	if err := v.plan.Check(t.job.Rank); err != nil {
		return err
	}
	if err := t.checkInsistence(v); err != nil {
		return err
	}
	return t.writeTables(v, peers)
}

// checkInsistence fails if this rank names a transport, and some peer is not connected by it.
func (t *MultiPeerTransport) checkInsistence(v *view) error {
	wanted := t.config.Topology.Transport
	if peer := slices.Index(v.connected, false); peer >= 0 && wanted != "" && wanted != topology.Auto {
		return fmt.Errorf("cannot reach rank %d by %s: %w; let the plan choose, or ask for nvl", peer, wanted, errNoNetwork)
	}
	return nil
}

var errNoNetwork = errors.New("this release of multipeer has no network transports")

// announce logs the outcome, with one warning for each cause of demotion.
func (t *MultiPeerTransport) announce(v *view) {
	byCause := map[string][]int{}
	for _, d := range v.demotions {
		byCause[d.Cause] = append(byCause[d.Cause], d.B)
	}
	for _, d := range v.demotions {
		if peers := byCause[d.Cause]; peers[0] == d.B {
			t.job.Log.Warn("a planned mapping failed, and the pair is demoted to the network", "peers", peers, "cause", d.Cause)
		}
	}
	if network := t.NetworkPeers(); len(network) > 0 {
		t.job.Log.Info("some peers stay unconnected", "count", len(network), "first", network[0], "why", errNoNetwork)
	}
	t.job.Log.Info("connected", "size", t.Size(), "device", t.job.Device.Info().Name, "mapped_peers", len(v.nvlRanks)-1)
}
