package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/bench"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/report"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/transport"
)

func (a *app) reportCommand() *cobra.Command {
	var (
		flags   jobFlags
		options report.Options
	)
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Test and measure a whole cluster, and write a report for a bug",
		Long: "Report runs check, the ordering tests between all pairs at once, and benchmarks for each kind of link.\n" +
			"It compares each pair's rate with what its hardware allows, and names slow pairs and the likely cause.\n" +
			"Rank 0 writes NAME.txt and NAME.json, even if the job fails. They hold no secret. Under a launcher this\n" +
			"process is one rank; otherwise it starts the ranks on this machine.",
		Example: "  srun -N 4 --ntasks-per-node 8 --gpus-per-node 8 multipeer report\n  multipeer report -n 8 --for 10m --output overnight",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			options.For, options.Strict = flags.duration, flags.strict
			r := report.New(version(), func(draft *report.Report) {
				_ = writeReport(flags.reportName, draft) // The last write reports any error.
			})
			return job[report.Report]{
				app: a, flags: &flags, print: printReport, describe: r.Describe,
				prepare: func(_, _ int, config *transport.Config) error {
					report.Configure(config)
					if size := options.MaxSize; cmd.Flags().Changed("max-size") && (size < report.MinSize || size > bench.MaxSize) {
						return fmt.Errorf("--max-size %v: use %v to %v", size, report.MinSize, bench.MaxSize)
					}
					if flags.reportName == "" {
						return errors.New("--output: give the files a name")
					}
					return nil
				},
				work: func(ctx context.Context, t *transport.MultiPeerTransport, progress func(string, float64)) (*report.Report, error) {
					options.Progress = progress
					return r, r.Run(ctx, t, options)
				},
				salvage: func(err error) *report.Report {
					r.Fail(cmd.Context(), err)
					return r
				},
				failure: func(r *report.Report) string { return r.Error },
				save:    func(r *report.Report) error { return a.saveReport(flags.reportName, r) },
			}.run(cmd)
		},
	}
	a.addJobFlags(cmd, &flags, 4)
	f := cmd.Flags()
	f.Lookup("for").Usage = "run the ordering tests for this `TIME` (default 1m; on the host 5s)"
	f.Var(&options.MaxSize, "max-size", "the largest `SIZE` of the benchmarks (default 128M; on the host 512K)")
	f.Lookup("max-size").DefValue = "0" // which the help leaves out
	f.StringVarP(&flags.reportName, "output", "o", "multipeer-report", "write `NAME`.txt and NAME.json")
	return cmd
}

func (a *app) saveReport(name string, r *report.Report) error {
	if err := writeReport(name, r); err != nil {
		return fmt.Errorf("--output: %w", err)
	}
	a.log.Linef(ui.Plain, "Wrote %s.txt and %[1]s.json.", name)
	return nil
}

func writeReport(name string, r *report.Report) error {
	var text bytes.Buffer
	printReport(ui.New(&text), r)
	document, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return errors.Join(os.WriteFile(name+".txt", text.Bytes(), 0o666), os.WriteFile(name+".json", append(document, '\n'), 0o666))
}
