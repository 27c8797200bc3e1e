package campaign_test

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A violation is a kind of broken guarantee.
type violation string

const (
	hung       violation = "hang"
	wrongBytes violation = "wrong bytes"
	leaked     violation = "leak"
	wrongBlame violation = "wrong blame"
	falseAlarm violation = "needless failure"
	unnoticed  violation = "unnoticed fault"
	crashed    violation = "crash"
	notShrunk  violation = "failed Shrink"
)

var rankPattern = regexp.MustCompile(`\brank (\d+)`)

// named returns the ranks that an error names. The first is the one that it blames.
func named(err string) (ranks []int) {
	for _, match := range rankPattern.FindAllStringSubmatch(err, -1) {
		rank, _ := strconv.Atoi(match[1])
		ranks = append(ranks, rank)
	}
	return ranks
}

// check returns the guarantees that a trial has broken, each once.
func (c *trial) check(o *outcome) (violations []violation) {
	note := func(what violation, broken bool) {
		if broken && !slices.Contains(violations, what) {
			violations = append(violations, what)
		}
	}
	note(leaked, len(o.files) > 0)
	for rank := range o.ranks {
		p := &o.ranks[rank]
		note(hung, p.hung)
		if p.hung || c.isVictim(rank) && o.injection != nil && (c.Fault.kills() || c.Fault == freeze && !c.Wakes) {
			continue
		}
		note(crashed, p.report == nil || !p.cmd.ProcessState.Success())
		if p.report == nil {
			continue
		}
		note(wrongBytes, p.report.Wrong > 0)
		note(leaked, len(p.report.Leaks) > 0)
		for _, err := range []string{p.report.Err, p.report.CloseErr} {
			note(falseAlarm, err != "" && (c.Fault.harmless() || o.injection == nil))
		}
		if !c.isVictim(rank) { // one that was cut off cannot know better than to blame the others
			note(wrongBlame, !c.blamesRightly(p.report.Err))
			note(unnoticed, p.report.Err == "" && c.mustFail(o))
			note(notShrunk, p.report.ShrinkErr != "" || !c.goesOnRightly(o, rank))
		}
	}
	return violations
}

func (c *trial) blamesRightly(err string) bool {
	ranks := named(err)
	if c.Fault == loseHost && c.sharesHost() && err != "" && !strings.Contains(err, "with its whole host") {
		return false
	}
	if c.Fault.twoEnded() {
		return err == "" || slices.Contains(ranks, c.Victim)
	}
	return err == "" || len(ranks) > 0 && c.isVictim(ranks[0])
}

// goesOnRightly reports whether a rank has ended in a group with all that have tried to go on. A death at the last moment of
// Grow may leave two groups.
func (c *trial) goesOnRightly(o *outcome, rank int) bool {
	group := o.ranks[rank].report.Survivors
	if c.Fault != killInGrow || c.Victim == c.Ranks {
		return group == nil || slices.Equal(group, o.shrinkers())
	}
	return !slices.ContainsFunc(group, func(other int) bool {
		return o.ranks[other].report == nil || !slices.Equal(o.ranks[other].report.Survivors, group)
	})
}

// mustFail reports whether the victim has left out a barrier that all ranks need.
func (c *trial) mustFail(o *outcome) bool {
	// Any other fault comes a moment after it is reported, and the victim may pass that barrier meanwhile.
	return o.injection != nil && o.injection.Stage <= lastRound && (c.Fault == leave || c.Fault == idle)
}

// shrinkers returns the ranks that have tried to go on.
func (o *outcome) shrinkers() (ranks []int) {
	for rank := range o.ranks {
		if r := o.ranks[rank].report; r != nil && (r.Survivors != nil || r.ShrinkErr != "") {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// overloaded reports whether the machine was too busy for the trial: it had run for a whole deadline, and
// failed, before its fault came.
func (c *trial) overloaded(o *outcome) bool {
	if !c.needsDeadline() && c.Fault != idle {
		return false
	}
	for rank := range o.ranks {
		r := o.ranks[rank].report
		if r != nil && r.Err != "" && r.FailedAt.Sub(o.start) >= c.Deadline && (o.injection == nil || r.FailedAt.Before(o.injection.At)) {
			return true
		}
	}
	return false
}

// runtimeFrames matches what tells nothing in the stacks of a rank that has hung.
var runtimeFrames = regexp.MustCompile(`(?m)^(created by )?(runtime|testing|sync)\..*\n\t.*\n| fp=0x.*`)

func (o *outcome) String() string {
	var b strings.Builder
	if o.injection != nil {
		fmt.Fprintf(&b, "the fault came after %v, in stage %d (%[2]v)\n", o.injection.At.Sub(o.start), o.injection.Stage)
	}
	for rank := range o.ranks {
		p := &o.ranks[rank]
		fmt.Fprintf(&b, "rank %d: %v", rank, p.cmd.ProcessState)
		if r := p.report; r != nil {
			if r.Err != "" {
				fmt.Fprintf(&b, "; failed after %v: %s", r.FailedAt.Sub(o.start), r.Err)
			}
			fmt.Fprintf(&b, "; %d of %d bytes wrong; Close: %q; leaks: %q; survivors: %v %s", r.Wrong, r.Verified, r.CloseErr, r.Leaks, r.Survivors, r.ShrinkErr)
		}
		fmt.Fprintf(&b, "\n%s", runtimeFrames.ReplaceAllString(strings.TrimSuffix(p.output.String(), "PASS\n"), ""))
	}
	for _, file := range o.files {
		fmt.Fprintln(&b, "left behind:", file.Name())
	}
	return b.String()
}
