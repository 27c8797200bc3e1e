package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/internal/bench"
	"github.com/multipeer/multipeer/internal/bytesize"
	"github.com/multipeer/multipeer/internal/ui"
	"github.com/multipeer/multipeer/transport"
)

func (a *app) benchCommand() *cobra.Command {
	var (
		flags    jobFlags
		options  = bench.Options{MinSize: 8, MaxSize: bytesize.MiB}
		plotFile string
	)
	cmd := &cobra.Command{
		Use:   "bench " + strings.Join(bench.Names(), "|"),
		Short: "Measure latency and bandwidth",
		Long: "Bench times one kind of call between the first rank and the last, for sizes that double, and\n" +
			"verifies the data of each size outside the timed part. All ranks take part in barrier and startup.\n" +
			"Under a launcher this process is one rank; otherwise it starts the ranks on this machine.",
		Example:   "  multipeer bench pingpong --max-size 16K\n  multipeer bench put --max-size 256M --blocks 16 --plot put.svg",
		ValidArgs: bench.Names(),
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return fmt.Errorf("name one benchmark: %s", strings.Join(bench.Names(), ", "))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			options.Name, options.For, options.Strict = args[0], flags.duration, flags.strict
			// A size that was given moves the default of the other out of its way.
			if !cmd.Flags().Changed("max-size") {
				options.MaxSize = max(options.MaxSize, options.MinSize)
			} else if !cmd.Flags().Changed("min-size") {
				options.MinSize = min(options.MinSize, options.MaxSize)
			}
			// Better to learn now than after the run. A launcher's other ranks may lack the folder.
			if _, err := os.Stat(filepath.Dir(plotFile)); err != nil && !bootstrap.Launched() {
				return badInput(fmt.Errorf("--plot: %w", err))
			}
			return job[bench.Report]{
				app: a, flags: &flags, print: printBench, open: options.Open,
				prepare: func(rank, ranks int, config *transport.Config) error {
					options.Configure(config, rank, ranks)
					return options.Validate(ranks)
				},
				work: func(ctx context.Context, t *transport.MultiPeerTransport, progress func(string, float64)) (*bench.Report, error) {
					options.Progress = progress
					return bench.Run(ctx, t, options)
				},
				verdict: func(r *bench.Report) string { return r.Error },
				save: func(r *bench.Report) error {
					if plotFile == "" {
						return nil
					}
					return os.WriteFile(plotFile, r.Figure().SVG(), 0o666)
				},
			}.run(cmd)
		},
	}
	a.addJobFlags(cmd, &flags, 2)
	f := cmd.Flags()
	f.Var(&options.MinSize, "min-size", "the smallest `SIZE`, as 8, 4K or 1MiB")
	f.Var(&options.MaxSize, "max-size", "the largest `SIZE`")
	f.IntVar(&options.Blocks, "blocks", 0, "share a message among at most `N` blocks; 0 is the whole GPU (default 1 in pingpong, else 0)")
	f.IntVar(&options.Threads, "threads", 0, "give each block `N` threads (default: by size)")
	f.BoolVar(&options.NoScratch, "no-scratch", false, "lend no shared memory, which keeps copies off the bulk copy engine")
	f.StringVar(&options.Call, "call", "", "what pingpong plays with: `sendrecv` (the default) or putsignal")
	f.DurationVar(&options.Cold, "cold", 0, "also time pingpong after this `TIME` of silence, as 200ms, in which proxies fall asleep")
	f.StringVar(&plotFile, "plot", "", "draw the results in `FILE`, as SVG")
	cmd.PreRun = func(_ *cobra.Command, args []string) {
		if args[0] == "pingpong" && !f.Changed("blocks") {
			options.Blocks = 1
		}
		if args[0] == "atomic" && !f.Changed("max-size") {
			options.MaxSize = 4 * bytesize.KiB // a proxy takes its words one by one
		}
	}
	return cmd
}

func printBench(p *ui.Printer, r *bench.Report) {
	p.Linef(ui.Bold, "%s: %s", r.Title(), r.Setting())
	if s := r.Rows[0].Startup; s != nil {
		p.Linef(ui.Plain, "New %.1f ms, Exchange %.1f ms, NewWindow %.1f ms: %.1f ms in all", s.New/1e3, s.Exchange/1e3, s.NewWindow/1e3, r.Rows[0].Microseconds/1e3)
		return
	}
	header := []string{"size", "blocks", "threads", "wrong", "median us", "GB/s"}
	if r.HasMemcpy() {
		header = append(header, "memcpy GB/s")
	}
	if r.HasCold() {
		header = append(header, "cold us")
	}
	table := ui.NewTable(header...).AlignRight(0, 1, 2, 3, 4, 5, 6)
	for _, row := range r.Rows {
		wrong := ui.Plain.Text("0")
		if row.Wrong > 0 {
			wrong = ui.Bad.Text(fmt.Sprint(row.Wrong))
		}
		cells := []any{bytesize.Size(row.Bytes), row.Blocks, row.Threads, wrong}
		for _, number := range []float64{row.Microseconds, row.GBps, cmp.Or(row.MemcpyGBps, row.ColdMicroseconds)} {
			cells = append(cells, fmt.Sprintf("%.3f", number))
		}
		table.Row(cells[:len(header)]...)
	}
	p.Table(table)
}
