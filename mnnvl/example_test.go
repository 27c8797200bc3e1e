package mnnvl_test

import (
	"fmt"
	"log"

	"github.com/multipeer/multipeer/mnnvl"
)

// Two GPUs share an NVLink domain when their fabrics are valid and equal.
func ExampleFabric() {
	cluster, err := mnnvl.ParseClusterID("5f3c1a2e-9b7d-4c60-8e11-0a1b2c3d4e5f")
	if err != nil {
		log.Fatal(err)
	}
	mine := mnnvl.Fabric{Cluster: cluster, Clique: 7}
	for _, theirs := range []mnnvl.Fabric{{Cluster: cluster, Clique: 7}, {Cluster: cluster, Clique: 8}, {Clique: 7}} {
		fmt.Println(theirs.Valid(), theirs == mine)
	}
	// Output:
	// true true
	// true false
	// false false
}
