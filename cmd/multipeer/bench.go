package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/bench"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/transport"
)

func (a *app) benchCommand() *cobra.Command {
	var (
		flags   jobFlags
		options = bench.Options{MinSize: 8, MaxSize: env.MiB}
	)
	cmd := &cobra.Command{
		Use:   "bench " + strings.Join(bench.Names(), "|") + " ...",
		Short: "Measure latency and bandwidth",
		Long: "Bench times one kind of call, for sizes that double, and verifies the data of each size outside\n" +
			"the timed part. The benchmarks put, get, sendrecv, pingpong, batch and atomic run between the first\n" +
			"rank and the last. The others involve all ranks, and several of them can be named at once.\n" +
			"Under a launcher this process is one rank; otherwise it starts the ranks on this machine.",
		Example: "  multipeer bench pingpong --max-size 16K\n  multipeer bench put --max-size 256M --blocks 16 --plot put.svg\n" +
			"  multipeer bench barrier allreduce alltoall -n 8\n  multipeer bench moe --tokens 128",
		ValidArgs: bench.Names(),
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return fmt.Errorf("name one benchmark: %s", strings.Join(bench.Names(), ", "))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			options.For, options.Strict = flags.duration, flags.strict
			// If only one of the two sizes was given, the other's default must not contradict it.
			if !cmd.Flags().Changed("max-size") {
				options.MaxSize = max(options.MaxSize, options.MinSize)
			} else if !cmd.Flags().Changed("min-size") {
				options.MinSize = min(options.MinSize, options.MaxSize)
			}
			suite := bench.NewSuite(args, options)
			return job[bench.Reports]{
				app: a, flags: &flags, print: printBench, open: suite.Open, work: suite.Run,
				prepare: func(rank, ranks int, config *transport.Config) error { return suite.Configure(config, rank, ranks) },
				failure: func(r *bench.Reports) string { return r.Error },
				save:    func(r *bench.Reports) error { return savePlots(flags.plotFile, r.Reports) },
				document: func(r *bench.Reports) any {
					if len(r.Reports) == 1 {
						return r.Reports[0]
					}
					return r
				},
			}.run(cmd)
		},
	}
	a.addJobFlags(cmd, &flags, 2)
	f := cmd.Flags()
	f.Var(&options.MinSize, "min-size", "the smallest `SIZE`, as 8, 4K or 1MiB")
	f.Var(&options.MaxSize, "max-size", "the largest `SIZE`")
	f.IntVar(&options.Blocks, "blocks", 0, "share a message among at most `N` blocks; 0 is the whole GPU, or the collectives' own choice (default 1 in pingpong, else 0)")
	f.IntVar(&options.Threads, "threads", 0, "give each block `N` threads (default: by size)")
	f.IntVar(&options.Tokens, "tokens", 0, "give each rank `N` tokens in moe (default 1, 16, 128 and 4096; on the host 4 and 16)")
	f.IntVar(&options.Ranges, "ranges", 0, "give batch `N` scattered ranges of each size, which is 32K by default (default 10000)")
	f.BoolVar(&options.NoScratch, "no-scratch", false, "give the kernels no shared memory, so that their copies do not use the bulk copy engine")
	f.StringVar(&options.Call, "call", "", "the `CALL` that pingpong times: sendrecv (the default) or putsignal")
	f.DurationVar(&options.Cold, "cold", 0, "also time pingpong after this `TIME` without traffic, such as 200ms, so that the CPU proxies are asleep")
	f.StringVar(&flags.plotFile, "plot", "", "draw the results in `FILE`, as SVG; several benchmarks each add their name to it")
	cmd.PreRun = func(_ *cobra.Command, args []string) {
		if args[0] == "pingpong" && !f.Changed("blocks") {
			options.Blocks = 1
		}
		if args[0] == "atomic" && !f.Changed("max-size") {
			options.MaxSize = 4 * env.KiB // A proxy executes atomics one at a time.
		}
		if args[0] == "batch" && !f.Changed("min-size") {
			options.MinSize = 32 * env.KiB
		}
		if args[0] == "batch" && !f.Changed("max-size") {
			options.MaxSize = 32 * env.KiB
		}
		if slices.Contains(args, "moe") && !f.Changed("ranks") {
			flags.ranks = 8
		}
	}
	return cmd
}

func savePlots(file string, reports []*bench.Report) (err error) {
	if file == "" {
		return nil
	}
	for _, r := range reports {
		name := file
		if ext := filepath.Ext(file); len(reports) > 1 {
			name = strings.TrimSuffix(file, ext) + "-" + r.Name + ext
		}
		err = errors.Join(err, os.WriteFile(name, r.Figure().SVG(), 0o666))
	}
	return err
}

func printBench(p *ui.Printer, all *bench.Reports) {
	for i, r := range all.Reports {
		if i > 0 {
			p.Linef(ui.Plain, "")
		}
		p.Linef(ui.Bold, "%s: %s", r.Title(), r.Setting())
		if s := r.Rows[0].Startup; s != nil {
			p.Linef(ui.Plain, "New %.1f ms, Exchange %.1f ms, NewWindow %.1f ms: %.1f ms in all", s.New/1e3, s.Exchange/1e3, s.NewWindow/1e3, r.Rows[0].Microseconds/1e3)
			continue
		}
		p.Table(benchTable(r.Rows))
		if r.MemoryGBps > 0 {
			p.Linef(ui.Plain, "the limit is the %.0f GB/s that a large copy reads and writes", r.MemoryGBps)
		}
	}
}

// A benchColumn is a column of the table of results. It is left out if all its cells are noCell.
type benchColumn struct {
	header string
	cell   func(bench.Row) any
}

const noCell = "-"

var benchColumns = []benchColumn{
	{"step", func(r bench.Row) any { return optional("%s", r.Step) }},
	{"tokens", func(r bench.Row) any { return optional("%d", r.Tokens) }},
	{"size", func(r bench.Row) any { return env.ByteSize(r.Bytes) }},
	{"ranges", func(r bench.Row) any { return optional("%d", r.Ranges) }},
	{"algorithm", func(r bench.Row) any { return optional("%s", r.Algorithm) }},
	{"blocks", func(r bench.Row) any { return optional("%d", r.Blocks) }},
	{"threads", func(r bench.Row) any { return optional("%d", r.Threads) }},
	{"wrong", func(r bench.Row) any {
		if r.Wrong > 0 {
			return ui.Bad.Text(fmt.Sprint(r.Wrong))
		}
		return 0
	}},
	{"median us", func(r bench.Row) any { return optional("%.3f", r.Microseconds) }},
	{"GB/s", func(r bench.Row) any { return optional("%.3f", r.GBps) }},
	{"device list GB/s", func(r bench.Row) any { return optional("%.3f", r.DeviceListGBps) }},
	{"one put GB/s", func(r bench.Row) any { return optional("%.3f", r.PutGBps) }},
	{"memcpy GB/s", func(r bench.Row) any { return optional("%.3f", r.MemcpyGBps) }},
	{"cold us", func(r bench.Row) any { return optional("%.3f", r.ColdMicroseconds) }},
	{"in a kernel us", func(r bench.Row) any { return optional("%.3f", r.KernelMicroseconds) }},
	{"of the limit", func(r bench.Row) any { return optional("%.0f%%", 100*r.OfLimit) }},
}

func optional[T comparable](format string, value T) string {
	if value == *new(T) {
		return noCell
	}
	return fmt.Sprintf(format, value)
}

func benchTable(rows []bench.Row) *ui.Table {
	var (
		header []string
		right  []int
		cells  = make([][]any, len(rows))
	)
	for _, column := range benchColumns {
		if !slices.ContainsFunc(rows, func(r bench.Row) bool { return column.cell(r) != noCell }) {
			continue
		}
		header, right = append(header, column.header), append(right, len(right))
		for i, row := range rows {
			cells[i] = append(cells[i], column.cell(row))
		}
	}
	table := ui.NewTable(header...).AlignRight(right...)
	for _, row := range cells {
		table.Row(row...)
	}
	return table
}
