package transport_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/bootstrap"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

// Each process that a launcher starts is one rank. The handle and the window are what it passes to
// its kernels.
func Example() {
	run := func(ctx context.Context) error {
		boot, err := bootstrap.FromEnv(ctx)
		if err != nil {
			return err
		}
		defer boot.Close()
		t, err := transport.New(ctx, boot, transport.Config{})
		if err != nil {
			return err
		}
		defer t.Close()
		if err := t.Exchange(ctx); err != nil {
			return err
		}
		handle, err := t.DeviceHandle()
		if err != nil {
			return err
		}
		window, err := t.NewWindow(ctx, 1<<20)
		if err != nil {
			return err
		}

		stream, err := t.Device().NewStream()
		if err != nil {
			return err
		}
		var kernel *device.Kernel // from Device.Compile or Device.Load
		if err := stream.Launch(kernel, t.Channels(), 256, handle, window); err != nil {
			return err
		}
		return errors.Join(stream.Sync(ctx), t.Err())
	}
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// Three ranks run as goroutines here, and rank 2 claims to be on another host.
func ExampleMultiPeerTransport_Reason() {
	ctx := context.Background()
	var ranks errgroup.Group
	for rank, boot := range bootstrap.InProcess(3) {
		ranks.Go(func() error {
			t, err := transport.New(ctx, boot, transport.Config{
				DeviceKind: device.Host,
				Topology:   topology.Settings{HostID: []string{"a", "a", "b"}[rank], NICFilter: "=none"},
			})
			if err != nil {
				return err
			}
			defer t.Close()
			if err := t.Exchange(ctx); err != nil {
				return err
			}
			for peer := 1; rank == 0 && peer < t.Size(); peer++ {
				fmt.Printf("rank %d: %s over %s: %s\n", peer, t.Type(peer), t.Link(peer), t.Reason(peer))
			}
			return nil
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// rank 1: nvl over shm: same host, shared memory
	// rank 2: tcp over ip: different hosts; neither rank has RDMA
}

// A rank that cannot go on tells the others, whose kernels and calls then fail instead of waiting.
func ExampleMultiPeerTransport_Abort() {
	ctx := context.Background()
	cause := errors.New("the input is corrupt")
	var ranks errgroup.Group
	for rank, boot := range bootstrap.InProcess(2) {
		ranks.Go(func() error {
			t, err := transport.New(ctx, boot, transport.Config{DeviceKind: device.Host})
			if err != nil {
				return err
			}
			defer t.Close()
			if rank == 1 {
				t.Abort(cause)
			}
			<-t.Done()
			return t.Err()
		})
	}
	log.Print(ranks.Wait()) // rank 1 (its host): the input is corrupt
}

// Each rank passes a word to the next, with no kernel of its own.
func ExampleTeam_Do() {
	ctx := context.Background()
	pass := func(boot bootstrap.Bootstrap) error {
		t, err := transport.New(ctx, boot, transport.Config{DeviceKind: device.Host})
		if err != nil {
			return err
		}
		defer t.Close()
		if err := errors.Join(t.Exchange(ctx), t.EnableCalls(ctx)); err != nil {
			return err
		}
		w, err := t.NewWindow(ctx, 16)
		if err != nil {
			return err
		}
		word := fmt.Appendf(nil, "rank %03d", t.Rank())
		if err := t.Device().Write(w.Ptr(), word); err != nil {
			return err
		}
		put := transport.Put{Peer: (t.Rank() + 1) % t.Size(), Dst: w, DstOffset: 8, Src: w, Bytes: 8}
		if err := t.World().Do(ctx, put, transport.Barrier{}); err != nil || t.Rank() != 0 {
			return err
		}
		err = t.Device().Read(word, w.Ptr().Add(8))
		fmt.Println("rank 0 got:", string(word))
		return err
	}
	var ranks errgroup.Group
	for _, boot := range bootstrap.InProcess(3) {
		ranks.Go(func() error { return pass(boot) })
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output: rank 0 got: rank 002
}
