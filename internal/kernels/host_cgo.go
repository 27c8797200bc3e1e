package kernels

// #cgo CXXFLAGS: -std=c++17 -O2 -fno-strict-aliasing -I${SRCDIR}/../../devicehandle/include
// #cgo LDFLAGS: -pthread
// const void* multipeer_builtin_kernels(void);
import "C"

import (
	"embed"

	"github.com/multipeer/multipeer/device"
	_ "github.com/multipeer/multipeer/devicehandle/include" // so that Go's cache sees the headers change
	"github.com/multipeer/multipeer/internal/linked"
)

// Embedding makes Go's cache see this folder's .cu and .cuh files change, too.
//
//go:embed *.cu *.cuh
var _ embed.FS

func loadOnHost(dev *device.Device) (*device.Module, error) {
	return linked.Module(dev, C.multipeer_builtin_kernels())
}
