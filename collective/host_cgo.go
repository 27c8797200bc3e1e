package collective

// #cgo CXXFLAGS: -std=c++17 -O2 -fno-strict-aliasing -I${SRCDIR}/../devicehandle/include
// #cgo LDFLAGS: -pthread
// const void* multipeer_collective_kernels(void);
import "C"

import (
	_ "embed"

	_ "github.com/multipeer/multipeer/devicehandle/include" // so that Go's cache sees the headers change
)

// Embedding makes Go's cache see the kernels change, too.
//
//go:embed kernels.cu
var _ string

func init() { code.Host = C.multipeer_collective_kernels() }
