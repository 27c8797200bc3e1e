package transport

// This file answers the command "multipeer waits".

import (
	"context"
	"strings"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport/internal/health"
)

// waitsService is that by which a rank that has been asked gets the answers of the others.
const waitsService = "waits"

// offerWaits tells the user and the job's other ranks what this rank waits for, until withdraw is called.
func offerWaits(job *subtransport.Job, health *health.Monitor) (withdraw func()) {
	plane := job.Plane
	source := &waits.Source{Job: plane.JobID(), Rank: job.Rank, Size: plane.Size(), State: health.State}
	source.Relay = func(ctx context.Context, rank int) (theirs waits.Rank, err error) {
		conn, err := plane.CallService(ctx, rank, waitsService)
		if err != nil {
			return theirs, err
		}
		defer conn.Close()
		err = conn.Swap(nil, &theirs)
		return theirs, err
	}
	stopServing := plane.Serve(context.Background(), waitsService, job.Timeout, func(_ context.Context, conn *control.PairConn) {
		_ = conn.Swap(source.Describe(), nil) // the asker acts on an error
	})
	stopOffering := waits.Offer(source)
	return func() {
		stopOffering()
		stopServing()
	}
}

// inSteps describes a collective call by its pending step. Between its steps it says otherwise.
func inSteps(pending func() []control.Wait, otherwise string) func() []waits.Wait {
	return func() (list []waits.Wait) {
		for _, w := range pending() {
			list = append(list, waits.Wait{Peer: w.Peer, What: w.Text})
		}
		if list == nil {
			return waits.Saying(otherwise)()
		}
		return list
	}
}

// inDo describes a Do by its calls. Their kernels report whom they wait for.
func inDo(list []Call) func() []waits.Wait {
	return func() []waits.Wait {
		var names []string
		for _, call := range list {
			if call != nil {
				names = append(names, call.name())
			}
		}
		return waits.Saying("Do is waiting for its calls: " + strings.Join(names, ", "))()
	}
}
