package include_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/multipeer/multipeer/devicehandle/include"
)

// A build step can unpack the headers of the very version that the program links, for nvcc's -I.
func Example() {
	folder, err := os.MkdirTemp("", "headers")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(folder)
	err = os.CopyFS(folder, include.FS)
	if err == nil {
		_, err = os.Stat(filepath.Join(folder, "multipeer", "device.cuh"))
	}
	fmt.Println(err)
	// Output: <nil>
}
