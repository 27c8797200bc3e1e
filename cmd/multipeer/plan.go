package main

import (
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/planview"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/topology"
)

// planRanksShown is how many ranks a table shows unless others are asked for.
const planRanksShown = 16

func (a *app) planCommand() *cobra.Command {
	var ranks []int
	cmd := &cobra.Command{
		Use:   "plan FILE|-",
		Short: "Plan a job from its ranks' facts, with no hardware",
		Example: `  multipeer check --save-facts facts.json && multipeer plan facts.json
  echo '{"ranks": [{"host": "a", "gpu": "g0"}, {"host": "b", "gpu": "g1"}]}' | multipeer plan -`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkVariables(); err != nil {
				return err
			}
			plan, err := readInput(cmd.Context(), a.stdin, args[0], func(r io.Reader) (*topology.Plan, error) {
				facts, warnings, err := topology.ReadFacts(r)
				if err != nil {
					return nil, fmt.Errorf("%w\nplan reads the facts that check, bench and report write with --save-facts", err)
				}
				a.warnAll(warnings)
				return topology.NewPlan(facts)
			})
			if err != nil {
				return err
			}
			return a.showPlan(cmd.Context(), plan, ranks)
		},
	}
	a.addJSONFlag(cmd)
	cmd.Flags().IntSliceVar(&ranks, "rank", nil, "show only the rows of these `ranks`")
	return cmd
}

func (a *app) showPlan(ctx context.Context, plan *topology.Plan, ranks []int) error {
	for _, rank := range ranks {
		if rank < 0 || rank >= plan.Size() {
			return badInput(fmt.Errorf("--rank %d: the job has ranks 0 to %d", rank, plan.Size()-1))
		}
	}
	all := len(ranks) == 0
	for rank := 0; all && rank < plan.Size() && (a.json || rank < planRanksShown); rank++ {
		ranks = append(ranks, rank)
	}
	if a.json {
		if err := planview.WriteJSON(ctx, a.stdout, plan, ranks); err != nil {
			return err
		}
	} else {
		printPlan(a.out, plan, ranks)
		if all && len(ranks) < plan.Size() {
			a.out.Blank()
			a.out.Linef(ui.Dim, "These are the first %d of %d ranks; --rank shows others, and --json all.", len(ranks), plan.Size())
		}
	}
	for _, rank := range ranks {
		if err := plan.Check(rank); err != nil {
			return err
		}
	}
	return nil
}

func printPlan(p *ui.Printer, plan *topology.Plan, ranks []int) {
	t := ui.NewTable("rank", "peers", "transport", "link", "reason").AlignRight(0)
	for _, rank := range ranks {
		t.Row(rank, rank, topology.Self, topology.LinkLocal, "NVL ranks: "+planview.Ranges(plan.NVLRanks(rank)))
		for _, g := range planview.Groups(plan, rank) {
			t.Row("", planview.Ranges(g.Peers), g.Transport, g.Link, g.Reason)
		}
	}
	p.Table(t)
}
