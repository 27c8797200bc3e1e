package device

// This file lets the checking mode of a transport see the device's work.

import (
	"maps"
	"slices"

	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/errmsg"
)

// checkMacro builds the device library's checks into a kernel.
const checkMacro = "MULTIPEER_CHECK"

func (d *Device) checkers() []core.Checker { return core.Of(d).Checkers() }

// withCheckMacro adds the macro in the checking mode, unless the program gives it itself. The variable counts too, since
// a program may compile before it makes its transport.
func (d *Device) withCheckMacro(defines map[string]string) map[string]string {
	if on, _ := env.Check.Bool(false); !on && len(d.checkers()) == 0 { // the transport refuses a bad value
		return defines
	}
	all := map[string]string{checkMacro: "1"}
	maps.Copy(all, defines)
	return all
}

// checkAlive refuses a launch whose arguments have been freed.
func (a *arguments) checkAlive() error {
	if slices.ContainsFunc(a.lifetimes, (*core.Lifetime).Ended) {
		return errmsg.BadArgumentf("%s: it is given a window, team or communicator that has been freed", env.Check)
	}
	return nil
}

// queueChecked queues work between the checkers' checks. It needs the stream's lock. A graph may outlive the transport, so
// it gets no checks of its own.
func (s *Stream) queueChecked(checkers []core.Checker, name string, queue func() error) error {
	if len(checkers) == 0 {
		return queue()
	}
	if _, capturing, err := s.drv().Capturing(); err != nil || capturing {
		return queue()
	}
	return checkers[0].Around(s.drv(), s.wrapped, name, func() error { return s.queueChecked(checkers[1:], name, queue) })
}
