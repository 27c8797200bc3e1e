// Package tests runs multipeer under the real launchers.
//
// The tests named TestRank are the ranks of a job. The others start this binary again under each
// launcher, to run those or to play one of the roles below.
package tests

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"testing"

	"github.com/multipeer/multipeer/bootstrap"
)

// Variables by which a test instructs its ranks.
const (
	roleVariable  = "TEST_ROLE"
	nodesVariable = "TEST_NODES" // how many the launcher was given
	mpiVariable   = "TEST_MPI"   // the library to load
)

var roles = map[string]func(*testing.M) error{
	"tests":           runTests,
	"MPI, then tests": testInsideMPI,
	"meet, then MPI":  startMPIAfterMeeting,
	"meet":            meetOnce,
}

func TestMain(m *testing.M) {
	flag.Parse()
	role, ok := roles[os.Getenv(roleVariable)]
	if !ok {
		os.Exit(m.Run())
	}
	if err := role(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(doneMark)
}

// doneMark is each rank's last line, so that a rank that never ran cannot pass.
const doneMark = "this rank has played its role"

func runTests(m *testing.M) error {
	if !bootstrap.Launched() {
		return bootstrap.ErrNoLauncher
	}
	if m.Run() != 0 {
		return errors.New("a test failed")
	}
	return nil
}

func meetOnce(*testing.M) error {
	boot, err := bootstrap.FromEnv(context.Background())
	if err != nil {
		return err
	}
	return boot.Close()
}
