package socket_test

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/socket"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

// Three ranks of one host insist on TCP, with two flows a pair.
func ExampleOptions() {
	ctx := context.Background()
	var ranks errgroup.Group
	for _, boot := range bootstrap.InProcess(3) {
		ranks.Go(func() error {
			t, err := transport.New(ctx, boot, transport.Config{
				DeviceKind: device.Host,
				Topology:   topology.Settings{Transport: topology.TCP},
				TCP:        socket.Options{Flows: 2, Threads: socket.NoThreads},
			})
			if err != nil {
				return err
			}
			defer t.Close()
			if err := t.Exchange(ctx); err != nil || t.Rank() != 2 {
				return err
			}
			fmt.Println(t.TCP().Type(), t.TCP().Peers())
			return nil
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output: tcp [0 1]
}
