package devicehandle_test

import (
	"encoding/binary"
	"fmt"

	"github.com/multipeer/multipeer/devicehandle"
)

// A kernel can store a multipeer::Status, for the host to read.
func ExampleStatus() {
	stored := binary.NativeEndian.AppendUint32(nil, uint32(devicehandle.BadRank))

	if status := devicehandle.Status(binary.NativeEndian.Uint32(stored)); status != devicehandle.OK {
		fmt.Println("the kernel says:", status)
	}
	// Output: the kernel says: no such rank
}
