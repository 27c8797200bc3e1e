package main

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/waits"
)

// waitsShown is how many of a rank's waits are printed without --json. Each block of a kernel may have its own.
const waitsShown = 12

func (a *app) waitsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "waits [PID...]",
		Short: "Ask running jobs what each of their ranks waits for",
		Long: "Ask running jobs what each of their ranks waits for, on all of their hosts.\n" +
			"A PID is that of a rank or of its launcher. Without one, all of your jobs on this host are asked.",
		RunE: func(cmd *cobra.Command, args []string) error {
			var pids []int
			for _, arg := range args {
				pid, err := strconv.Atoi(arg)
				if err != nil || pid < 1 {
					return badInput(fmt.Errorf("%q is not the number of a process", arg))
				}
				pids = append(pids, pid)
			}
			survey, err := waits.Ask(cmd.Context(), pids...)
			if errors.Is(err, device.ErrBadArgument) {
				return badInput(err)
			} else if err != nil {
				return err
			}
			err = a.result(survey, func(p *ui.Printer) { printSurvey(p, survey) })
			if err == nil && len(survey.Jobs) == 0 {
				return errors.New("no rank has answered; run this as the job's user, on one of its hosts")
			}
			return err
		},
	}
	a.addJSONFlag(cmd)
	return cmd
}

func printSurvey(p *ui.Printer, s *waits.Survey) {
	for _, silent := range s.Silent {
		p.Linef(ui.Bad, "process %d: %s", silent.PID, silent.Why)
	}
	for i, job := range s.Jobs {
		if i+len(s.Silent) > 0 {
			p.Blank()
		}
		if job.SettingUp {
			p.Linef(ui.Bold, "Still setting up, of %d rank(s)", job.Size)
		} else {
			p.Linef(ui.Bold, "A job of %d rank(s)", job.Size)
		}
		for _, r := range job.Ranks {
			printWaits(p, r)
		}
		if laggards := job.Laggards(); len(laggards) > 0 {
			p.Linef(ui.Warn, "Waited for, and waiting for no rank: %s", errmsg.Ranks(laggards))
		}
	}
}

func printWaits(p *ui.Printer, r waits.Rank) {
	name := errmsg.Rank(r.Rank, r.Host)
	switch {
	case r.Silent != "":
		p.Linef(ui.Bad, "%s: %s", name, errmsg.Text(r.Silent))
	case r.Failure != "":
		p.Linef(ui.Bad, "%s, process %d: its transport has failed: %s", name, r.PID, errmsg.Text(r.Failure))
	case len(r.Waits) == 0:
		p.Linef(ui.Plain, "%s, process %d: waits for nothing in multipeer", name, r.PID)
	default:
		p.Linef(ui.Plain, "%s, process %d:", name, r.PID)
	}
	for _, w := range r.Waits[:min(len(r.Waits), waitsShown)] {
		p.Linef(ui.Plain, "  %s", errmsg.Text(w.String()))
	}
	if more := len(r.Waits) - waitsShown; more > 0 {
		p.Linef(ui.Plain, "  and %d shorter wait(s), which --json lists", more)
	}
}
