package nvl_test

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

// Three ranks are goroutines of one host. Rank 2 may map only rank 0.
func ExampleTransport() {
	ctx := context.Background()
	var ranks errgroup.Group
	for _, boot := range bootstrap.InProcess(3) {
		ranks.Go(func() error {
			t, err := transport.New(ctx, boot, transport.Config{
				DeviceKind: device.Host,
				Topology:   topology.Settings{NVLRanks: [][]int{nil, nil, {0, 2}}[boot.Rank()]},
			})
			if err != nil {
				return err
			}
			defer t.Close()
			if err := t.Exchange(ctx); err != nil || t.Rank() != 2 {
				return err
			}
			mapped := t.NVL()
			fmt.Println(mapped.Ranks(), mapped.ToNVL(2), mapped.Sharing(0))
			return nil
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output: [0 2] 1 direct
}
