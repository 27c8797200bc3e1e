package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/internal/env"
)

// The exit statuses.
const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2 // also unreadable input
)

// app is one run of the command: its arguments and streams.
type app struct {
	args           []string
	stdin          io.Reader
	stdout, stderr io.Writer
	out, log       *ui.Printer // over stdout and stderr
	json           bool
	launched       bool // this is a rank that this command has started for a job of its own
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "multipeer",
		Short:         "Check, measure and explain how GPU ranks reach each other",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.PersistentFlags().BoolVar(&a.launched, launchedFlag, false, "")
	root.PersistentFlags().Lookup(launchedFlag).Hidden = true
	root.AddCommand(a.checkCommand(), a.benchCommand(), a.reportCommand(), a.runCommand(), a.waitsCommand())
	root.AddCommand(a.topoCommand(), a.planCommand(), a.doctorCommand(), variablesTopic())
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		if slices.Contains(a.args, "-np") { // mpirun's spelling reads as -n with the value "p"
			return errors.Join(err, errors.New("give the number of ranks as -n N, not -np"))
		}
		return err
	})
	addCompletions(root)
	return root
}

// execute runs the command line args and returns the exit status.
func execute(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{args: args, stdin: stdin, stdout: stdout, stderr: stderr, out: ui.New(stdout), log: ui.New(stderr)}
	root := a.rootCommand()
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	addBuiltIns(root)
	if len(args) == 0 {
		root.SetOut(stderr)
		_ = root.ExecuteContext(ctx) // prints the help
		return exitUsage
	}
	parsed := false
	root.PersistentPreRun = func(*cobra.Command, []string) { parsed = true }

	cmd, err := root.ExecuteContextC(ctx)
	if err = cmp.Or(err, a.out.Err()); err == nil {
		return exitOK
	}
	if !errors.Is(err, errReported) {
		a.printError(err)
	}
	if !parsed {
		a.log.Linef(ui.Plain, "See '%s --help'.", cmd.CommandPath())
		return exitUsage
	}
	if isBadInput(err) {
		return exitUsage
	}
	return exitFailure
}

// inputError is wrong usage or unreadable input that only a command itself can notice.
type inputError struct{ error }

func (e inputError) Unwrap() error { return e.error }

// badInput makes err end the command with exitUsage.
func badInput(err error) error { return inputError{err} }

func isBadInput(err error) bool {
	return errors.As(err, new(inputError)) || errors.As(err, new(*env.Error))
}

// errReported ends the command with exitFailure and no message, which another process prints.
var errReported = errors.New("failed")

func (a *app) printError(err error) {
	prefix := "multipeer: "
	for line := range strings.SplitSeq(strings.TrimSpace(err.Error()), "\n") {
		a.log.Linef(ui.Bad, "%s%s", prefix, strings.TrimSpace(line))
		prefix = "  "
	}
}

// warnf prints a warning on standard error.
func (a *app) warnf(format string, args ...any) {
	a.log.Linef(ui.Warn, "multipeer: warning: "+format, args...)
}

// addJSONFlag gives cmd the --json flag that result obeys.
func (a *app) addJSONFlag(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&a.json, "json", false, "print one JSON document instead of tables")
}

// result prints a command's result on standard output: doc with --json, and otherwise what printText writes.
func (a *app) result(doc any, printText func(*ui.Printer)) error {
	if !a.json {
		printText(a.out)
		return a.out.Err()
	}
	encoder := json.NewEncoder(a.stdout)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(doc)
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
