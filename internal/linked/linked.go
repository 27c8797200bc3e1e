// Package linked makes modules of kernels that cgo linked into the program.
package linked

import (
	"errors"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/driver"
	"github.com/multipeer/multipeer/internal/hostdev"
)

// Module loads on a host device the table that a function made by MULTIPEER_HOST_MODULE returned.
func Module(dev *device.Device, table unsafe.Pointer) (*device.Module, error) {
	m, err := driver.WrapModule(dev, func(d driver.Device) (driver.Module, error) {
		host, ok := d.(*hostdev.Device)
		if !ok {
			return nil, errors.New("kernels that were linked in run only on the host device")
		}
		return host.Link(table)
	})
	return m.(*device.Module), err
}
