package transport

import (
	"cmp"
	"context"
	"fmt"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
)

// rankSettings are a rank's first message on the control plane. The protocol's version has been compared before.
type rankSettings struct {
	Layout int          `json:"layout"`
	Shape  layout.Shape `json:"shape"`
	Host   string       `json:"host"`
	Queued bool         `json:"queue_mapped,omitempty"`
	Check  bool         `json:"check,omitempty"`
}

// commonSettings are those in which all ranks must agree.
var commonSettings = []struct {
	name    string
	explain func(error) error
	of      func(*rankSettings) int
}{
	{"handle version", sameRelease, func(g *rankSettings) int { return g.Layout }},
	{"Config.Channels", sameValue, func(g *rankSettings) int { return g.Shape.Channels }},
	{"Config.Signals", sameValue, func(g *rankSettings) int { return g.Shape.Signals }},
	{"Config.Barriers", sameValue, func(g *rankSettings) int { return g.Shape.Barriers }},
	{"Config.StagingBytes", sameValue, func(g *rankSettings) int { return g.Shape.StagingBytes }},
}

func sameRelease(err error) error {
	return fmt.Errorf("%w; run one release of multipeer on all ranks", err)
}

func sameValue(err error) error { return errmsg.BadArgumentf("%w; all ranks must give the same", err) }

// compareSettings checks that the ranks can work together, before any of them spends time on its device. It is
// collective, and returns the number of lower ranks on this host.
func compareSettings(ctx context.Context, job *subtransport.Job, config *Config, configErr error) (localRank int, err error) {
	mine := rankSettings{
		Layout: layout.Version,
		Shape:  job.Shape,
		Queued: config.QueueMapped,
		Check:  config.Check,
		Host:   cmp.Or(config.Topology.HostID, job.System.Files.BootID()),
	}
	all, err := control.Gather(ctx, job.Plane, "check settings", mine, configErr)
	if err != nil {
		return 0, err
	}
	for _, setting := range commonSettings {
		if err := control.AllSame(all, setting.name, setting.of); err != nil {
			return 0, setting.explain(err)
		}
	}
	if err := cmp.Or(
		control.AllSame(all, "Config.QueueMapped", func(g *rankSettings) bool { return g.Queued }),
		control.AllSame(all, "Config.Check or MULTIPEER_CHECK", func(g *rankSettings) bool { return g.Check }),
	); err != nil {
		return 0, sameValue(err)
	}
	for _, g := range all[:job.Rank] {
		if g.Host == mine.Host {
			localRank++
		}
	}
	return localRank, nil
}
