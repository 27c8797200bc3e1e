package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/bench"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/planview"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/report"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/litmus"
)

// shownPairs is how many pairs the text names for each finding. The JSON has all.
const shownPairs = 8

func printReport(p *ui.Printer, r *report.Report) {
	p.Linef(ui.Bold, "multipeer %s, %s", r.Version, r.Started.Format(time.RFC3339))
	if r.Ranks != nil {
		p.Linef(ui.Plain, "%s on %s, started by %s", ui.Count(len(r.Ranks), "rank"), ui.Count(len(r.Hosts), "host"), r.Launcher)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Variables)) {
		p.Linef(ui.Dim, "%s=%s", name, r.Variables[name])
	}
	printLinks(p, r)
	printOrdering(p, r)
	if r.Curves != nil {
		p.Blank()
		printBench(p, &bench.Reports{Reports: r.Curves})
	}
	printHosts(p, r)
	p.Blank()
	printRanksWithoutGPU(p, r)
	if r.OK {
		slow := 0
		for _, link := range r.Links {
			slow += link.Slow
		}
		p.Linef(ui.Good, "ok: no wrong or stale data; %d of %d pairs are slow", slow, len(r.Pairs))
		return
	}
	p.Linef(ui.Bad, "FAILED%s:", optionalText(" in %s", r.Stopped))
	for line := range strings.Lines(r.Error) {
		p.Linef(ui.Bad, "  %s", strings.TrimSpace(line))
	}
}

// printRanksWithoutGPU keeps a job that was given no GPUs from passing as a test of them.
func printRanksWithoutGPU(p *ui.Printer, r *report.Report) {
	var ranks []int
	for rank, described := range r.Ranks {
		if described.Device == device.Host {
			ranks = append(ranks, rank)
		}
	}
	if ranks != nil {
		p.Linef(ui.Warn, "No GPU was tested for %s (%s), whose kernels ran on CPUs.", ui.Count(len(ranks), "rank"), planview.Ranges(ranks))
		p.Linef(ui.Plain, "To test GPUs, ask the scheduler for them, as with srun --gpus-per-node, and give --device cuda.")
	}
}

func optionalText(format, value string) string {
	if value == "" {
		return ""
	}
	return fmt.Sprintf(format, value)
}

func printHeading(p *ui.Printer, title string) {
	p.Blank()
	p.Linef(ui.Bold, "%s", title)
}

func printLinks(p *ui.Printer, r *report.Report) {
	if r.Links == nil {
		return
	}
	printHeading(p, "Links, in GB/s")
	table := ui.NewTable("kind", "pairs", "slow", "least", "median", "most", "limit", "of the limit", "limited by").AlignRight(1, 2, 3, 4, 5, 6, 7)
	for _, l := range r.Links {
		share := noCell
		if l.LimitGBps > 0 {
			share = fmt.Sprintf("%.0f%%", 100*l.MedianGBps/l.LimitGBps)
		}
		rate := func(gbps float64) string { return optional("%.1f", gbps) }
		table.Row(l.Kind, l.Pairs, l.Slow, rate(l.MinGBps), rate(l.MedianGBps), rate(l.MaxGBps), rate(l.LimitGBps), share, cmp.Or(l.LimitedBy, noCell))
	}
	p.Table(table)
	if r.Slow != nil {
		printHeading(p, "Slow pairs")
	}
	for _, s := range r.Slow {
		p.Linef(ui.Warn, "  %s", listPairs(s.Pairs, func(pair [2]int) string { return fmt.Sprintf(" (%.1f GB/s)", r.Rate(pair)) }))
		p.Linef(ui.Plain, "    likely cause: %s", s.Cause)
	}
}

func listPairs(pairs [][2]int, detail func([2]int) string) string {
	var names []string
	for _, pair := range pairs[:min(len(pairs), shownPairs)] {
		names = append(names, fmt.Sprintf("%d to %d%s", pair[0], pair[1], detail(pair)))
	}
	if more := len(pairs) - shownPairs; more > 0 {
		names = append(names, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(names, ", ")
}

func printOrdering(p *ui.Printer, r *report.Report) {
	if r.Ordering == nil {
		return
	}
	printHeading(p, "Ordering")
	table := ui.NewTable("kind", "protocol", "pairs", "rounds", "stale words", "result").AlignRight(2, 3, 4)
	for _, link := range r.Links {
		for _, o := range r.Ordering {
			result := ui.Good.Text("ok")
			switch {
			case o.Kind != link.Kind:
				continue
			case o.Pairs == 0:
				result = ui.Dim.Text("does not apply")
			case o.Failed():
				result = ui.Bad.Text("STALE DATA from " + listPairs(o.StalePairs, func([2]int) string { return "" }))
			case o.Protocol == litmus.Control:
				result = ui.Dim.Text("the control, which may read stale words")
			}
			table.Row(o.Kind, o.Protocol, o.Pairs, o.Rounds, o.Stale, result)
		}
	}
	p.Table(table)
}

// printHosts shows the hosts that doctor describes alike together.
func printHosts(p *ui.Printer, r *report.Report) {
	var texts []string
	alike := map[string][]int{}
	for i, host := range r.Hosts {
		var text strings.Builder
		printDoctor(ui.New(&text), host.Doctor)
		if alike[text.String()] == nil {
			texts = append(texts, text.String())
		}
		alike[text.String()] = append(alike[text.String()], i)
	}
	for _, text := range texts {
		var names []string
		for _, i := range alike[text] {
			names = append(names, r.Hosts[i].Name)
		}
		printHeading(p, "On "+strings.Join(names, ", "))
		printDoctor(p, r.Hosts[alike[text][0]].Doctor)
	}
}
