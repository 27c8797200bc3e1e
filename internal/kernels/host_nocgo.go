//go:build !cgo

package kernels

import (
	"errors"

	"github.com/multipeer/multipeer/device"
)

func loadOnHost(*device.Device) (*device.Module, error) {
	return nil, errors.New("this program was built without cgo, so it has no kernels for the host device")
}
