package bootstrap_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/multipeer/multipeer/bootstrap"
)

// Under mpirun, srun, torchrun or multipeer run, each process is one rank.
func ExampleFromEnv() {
	boot, err := bootstrap.FromEnv(context.Background())
	if errors.Is(err, bootstrap.ErrNoLauncher) {
		boot, err = bootstrap.InProcess(1)[0], nil
	}
	if err != nil {
		log.Fatal(err)
	}
	defer boot.Close()
	fmt.Printf("rank %d of %d\n", boot.Rank(), boot.Size())
}

// Without a launcher, rank 0 hands its id to the others by any means.
func ExampleListen() {
	ctx := context.Background()
	root, err := bootstrap.Listen()
	if err != nil {
		log.Fatal(err)
	}
	id := root.ID()

	greet := func(boot bootstrap.Bootstrap, err error) error {
		if err != nil {
			return err
		}
		defer boot.Close()
		all, err := boot.AllGather(ctx, fmt.Appendf(nil, "I am %d", boot.Rank()))
		if boot.Rank() == 0 {
			fmt.Printf("%q\n", all)
		}
		return err
	}
	var ranks errgroup.Group
	ranks.Go(func() error { return greet(root.Meet(ctx, 2)) })
	ranks.Go(func() error { return greet(bootstrap.Join(ctx, id, 1, 2)) })
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output: ["I am 0" "I am 1"]
}
