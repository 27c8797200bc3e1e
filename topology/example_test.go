package topology_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/multipeer/multipeer/topology"
)

// Any job can be planned from its facts, with no hardware at hand.
func ExampleNewPlan() {
	plan, err := topology.NewPlan([]topology.Facts{
		{Host: "a", GPU: "a0", PeerAccess: []string{"a1"}, RDMA: topology.IBGDA},
		{Host: "a", GPU: "a1", PeerAccess: []string{"a0"}, RDMA: topology.IBGDA},
		{Host: "b", GPU: "b0", RDMA: topology.IBGDA},
		{Host: "c", GPU: "c0"},
	})
	if err != nil {
		log.Fatal(err)
	}
	for peer := 1; peer < plan.Size(); peer++ {
		fmt.Printf("%d: %s: %s\n", peer, plan.Pair(0, peer).Transport, plan.Reason(0, peer))
	}
	// Output:
	// 1: nvl: same host, peer access both ways
	// 2: ibgda: different hosts; both ranks have ibgda
	// 3: tcp: different hosts; rank 3 has no RDMA
}

func ExampleReadMachine() {
	// As nvidia-smi topo -m prints it.
	const saved = "" +
		"\tGPU0\tGPU1\tmlx5_0\tmlx5_1\n" +
		"GPU0\t X \tNV18\tPIX\tSYS\n" +
		"GPU1\tNV18\t X \tSYS\tPIX\n" +
		"mlx5_0\tPIX\tSYS\t X \tSYS\n" +
		"mlx5_1\tSYS\tPIX\tSYS\t X \n"
	machine, err := topology.ReadMachine(strings.NewReader(saved), topology.Settings{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(machine.Links[0][1].NVLinks(), "NVLinks")
	for _, gpu := range machine.GPUs {
		fmt.Println("GPU", gpu.Index, "uses", gpu.NIC)
	}
	// Output:
	// 18 NVLinks
	// GPU 0 uses mlx5_0
	// GPU 1 uses mlx5_1
}
