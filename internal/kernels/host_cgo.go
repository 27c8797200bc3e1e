package kernels

// #cgo CXXFLAGS: -std=c++17 -O2 -fno-strict-aliasing -I${SRCDIR}/../../devicehandle/include
// #cgo LDFLAGS: -pthread
// const void* multipeer_builtin_kernels(void);
// const void* multipeer_builtin_barrier(void);
// const void* multipeer_builtin_all_reduce(void);
import "C"

import (
	"embed"

	_ "github.com/multipeer/multipeer/devicehandle/include" // so that Go's cache sees the headers change
)

// Embedding makes Go's cache see this folder's .cu and .cuh files change, too.
//
//go:embed *.cu *.cuh
var _ embed.FS

func init() {
	code.Host = C.multipeer_builtin_kernels()
	barrierCode.Host = C.multipeer_builtin_barrier()
	allReduceCode.Host = C.multipeer_builtin_all_reduce()
}
