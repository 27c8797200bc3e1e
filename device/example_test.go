package device_test

import (
	"context"
	"fmt"
	"log"

	"github.com/multipeer/multipeer/device"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	dev, err := device.Open(device.Options{})
	check(err)
	defer dev.Close()

	module, err := dev.Compile(ctx, device.Source{Text: `
		extern "C" __global__ void spell(char* out, char first) { out[threadIdx.x] = first + threadIdx.x; }`})
	check(err)
	spell, err := module.Kernel("spell")
	check(err)
	out, err := dev.AllocHost(8)
	check(err)
	stream, err := dev.NewStream()
	check(err)

	check(stream.Launch(spell, 1, 8, out, byte('a')))
	check(stream.Sync(ctx))
	fmt.Printf("%s\n", out.Bytes())
	// Output: abcdefgh
}
