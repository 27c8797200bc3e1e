package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/nvl"
	"github.com/multipeer/multipeer/socket"
	"github.com/multipeer/multipeer/topology"
)

// variablesTopic is "multipeer help environment".
func variablesTopic() *cobra.Command {
	table := ui.NewTable()
	for _, d := range env.All {
		table.Row(d.Var, d.Meaning)
	}
	var text strings.Builder
	ui.New(&text).Table(table)
	return &cobra.Command{Use: "environment", Short: "The MULTIPEER_* variables", Long: text.String()}
}

// checkVariables does for a command that runs no job what a rank does at its start: it warns of unknown
// variables, and refuses settings that cannot be read.
func checkVariables() error {
	err := errors.Join(
		errorOf(env.Logger()),
		errorOf(env.Timeout.Duration(0)),
		errorOf(env.WaitTimeout.DurationOrOff(0)),
		errorOf(env.Check.Bool(false)),
		errorOf(env.ProxySpin.Duration(0)),
		errorOf(env.Parse(env.Device, device.Auto, device.ParseKind)),
		errorOf(env.Parse(env.Sharing, nil, nvl.ParseSharing)),
		errorOf(env.Parse(env.SocketIfname, env.NameFilter{}, env.ParseNameFilter)),
		errorOf(topology.Settings{}.WithEnv()),
		errorOf(ibgda.Options{}.WithEnv()),
		errorOf(socket.Options{}.WithEnv()),
	)
	if err != nil {
		return badInput(err)
	}
	return nil
}

func errorOf[T any](_ T, err error) error { return err }
