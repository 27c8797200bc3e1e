package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"

	"github.com/multipeer/multipeer/collective"
)

type communicator struct {
	*collective.Communicator
	team    team
	ownTeam C.mp_team
}

const communicators = kind[C.mp_communicator, *communicator]("communicator")

//export mp_communicator_new
func mp_communicator_new(ctx C.mp_context, h C.mp_team, options *C.const_communicator_options, out *C.mp_communicator) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error {
		out, tm, o := result(out), teams.get(h), sizedStruct("mp_communicator_options", options)
		c, err := collective.New(ctx, tm.Team, collective.Options{
			Blocks: int(o.blocks), Name: C.GoString(o.name), FailAlone: o.fail_alone != 0, SwitchSums: o.switch_sums != 0,
			OverlappingMessages: o.overlapping_messages != 0,
			Channels:            int(o.channels), Signals: int(o.signals), Barriers: int(o.barriers), StagingBytes: int(o.staging_bytes),
		})
		if err != nil {
			return err
		}
		made := &communicator{Communicator: c, team: tm}
		*out = communicators.add(made, idOf(tm.owner.handle))
		made.ownTeam = teams.add(team{Team: c.Team(), owner: tm.owner, permanent: true}, idOf(*out))
		return nil
	})
}

//export mp_communicator_close
func mp_communicator_close(ctx C.mp_context, h C.mp_communicator) C.mp_result {
	return guardWait(ctx, func(ctx context.Context) error {
		return communicators.end(h, func(c *communicator) error { return c.Close(ctx) })
	})
}

//export mp_communicator_team
func mp_communicator_team(c C.mp_communicator) C.mp_team {
	return guardValue(C.mp_team{}, func() C.mp_team { return communicators.get(c).ownTeam })
}

//export mp_communicator_abort
func mp_communicator_abort(c C.mp_communicator, reason *C.const_char) C.mp_result {
	return guard(func() error {
		var cause error
		if reason != nil {
			cause = errors.New(C.GoString(reason))
		}
		communicators.get(c).Abort(cause)
		return nil
	})
}

//export mp_communicator_err
func mp_communicator_err(c C.mp_communicator) C.mp_result {
	return guard(func() error { return communicators.get(c).Err() })
}

//export mp_communicator_lanes
func mp_communicator_lanes(c C.mp_communicator) C.int {
	return guardInt(func() int { return communicators.get(c).Lanes() })
}

//export mp_communicator_blocks
func mp_communicator_blocks(c C.mp_communicator, bytes C.size_t) C.int {
	return guardInt(func() int { return communicators.get(c).Blocks(length(bytes)) })
}
