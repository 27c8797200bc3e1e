//go:build !cgo

package kernels

import (
	"context"

	"github.com/multipeer/multipeer/device"
)

// loadOnHost builds the kernels as a user's would be, since nothing could link them in.
func loadOnHost(ctx context.Context, dev *device.Device) (*device.Module, error) {
	return dev.Compile(ctx, device.Source{Name: "builtin.cu", Text: `#include "kernels.cu"`, Headers: sources})
}
