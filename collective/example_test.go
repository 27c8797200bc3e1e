package collective_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/collective"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/transport"
)

// Three ranks, which are goroutines here, add up their numbers in place.
func ExampleCommunicator_AllReduce() {
	ctx := context.Background()
	sum := func(boot bootstrap.Bootstrap) error {
		t, err := transport.New(ctx, boot, transport.Config{DeviceKind: device.Host})
		if err != nil {
			return err
		}
		defer t.Close()
		if err := t.Exchange(ctx); err != nil {
			return err
		}
		comm, commErr := collective.New(ctx, t.World(), collective.Options{})
		window, windowErr := t.NewWindow(ctx, 4)
		stream, streamErr := t.Device().NewStream()
		if err := errors.Join(commErr, windowErr, streamErr); err != nil {
			return err
		}

		number := binary.NativeEndian.AppendUint32(nil, uint32(t.Rank()+1))
		if err := t.Device().Write(window.Ptr(), number); err != nil {
			return err
		}
		place := collective.Place{Window: window}
		if err := comm.AllReduce(stream, place, place, 1, collective.Int32, collective.Sum); err != nil {
			return err
		}
		err = errors.Join(stream.Sync(ctx), t.Err(), t.Device().Read(number, window.Ptr()))
		fmt.Println(binary.NativeEndian.Uint32(number))
		return errors.Join(err, comm.Close(ctx))
	}
	var ranks errgroup.Group
	for _, boot := range bootstrap.InProcess(3) {
		ranks.Go(func() error { return sum(boot) })
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// 6
	// 6
	// 6
}
