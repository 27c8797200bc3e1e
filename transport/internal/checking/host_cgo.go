package checking

// #cgo CXXFLAGS: -std=c++17 -O2 -fno-strict-aliasing -I${SRCDIR}/../../../devicehandle/include
// #cgo LDFLAGS: -pthread
// const void* multipeer_checking_kernels(void);
import "C"

import (
	"embed"

	_ "github.com/multipeer/multipeer/devicehandle/include" // so that Go's cache sees the headers change
)

// Embedding makes Go's cache see the source change, too.
//
//go:embed sweep.cu
var _ embed.FS

func init() { code.Host = C.multipeer_checking_kernels() }
