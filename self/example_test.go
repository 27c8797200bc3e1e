package self_test

import (
	"context"
	"fmt"
	"log"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/transport"
)

// Even a job of one rank has a peer.
func Example() {
	ctx := context.Background()
	t, err := transport.New(ctx, bootstrap.InProcess(1)[0], transport.Config{DeviceKind: device.Host})
	if err != nil {
		log.Fatal(err)
	}
	defer t.Close()
	if err := t.Exchange(ctx); err == nil {
		fmt.Println(t.Self().Type(), t.Self().Peers())
	}
	// Output: self [0]
}
