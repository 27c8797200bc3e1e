package ibgda_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/ibgda"
	"github.com/multipeer/multipeer/transport"
)

// Each rank asks for two pairs of NICs to a peer, and prints those that it got.
func ExampleTransport_Rails() {
	run := func(ctx context.Context) error {
		boot, err := bootstrap.FromEnv(ctx)
		if err != nil {
			return err
		}
		defer boot.Close()
		t, err := transport.New(ctx, boot, transport.Config{RDMA: ibgda.Options{Rails: 2}})
		if err != nil {
			return err
		}
		defer t.Close()
		if err := t.Exchange(ctx); err != nil {
			return err
		}
		rdma := t.IBGDA()
		if rdma == nil {
			return errors.New("no peer is reached by ibgda")
		}
		for _, peer := range rdma.Peers() {
			for _, rail := range rdma.Rails(peer) {
				fmt.Printf("rank %d: %v to %v\n", peer, rail.NIC, rail.PeerNIC)
			}
		}
		return nil
	}
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
