// Package share lets one device map another's memory, in this process or in any other.
package share

import (
	"errors"
	"fmt"
	"io"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/driver"
)

// A Method is a way of sharing.
type Method = driver.Method

// The ways of sharing. With all but IPC, memory lives until its owner and every importer have closed
// it, or have died.
const (
	Direct = driver.Direct // within one [Space]; every allocation allows it
	FD     = driver.FD     // a POSIX descriptor, for processes on one host
	IPC    = driver.IPC    // legacy CUDA IPC, for other processes on one host
	Fabric = driver.Fabric // a fabric handle, for hosts in one NVLink domain
)

// A Handle names an allocation. All of it but the File can be sent as JSON.
type Handle = driver.Handle

// Methods returns the ways that dev claims. Only a trial shows whether one works.
func Methods(dev *device.Device) []Method { return driver.Unwrap(dev).Methods() }

// Space returns a name that two devices have in common exactly when Direct is open to them.
func Space(dev *device.Device) string { return driver.Unwrap(dev).Space() }

// Memory is an allocation that can be exported, or a mapping of one. Closing its device closes it.
type Memory struct {
	owned  driver.Owned
	memory driver.Memory
	size   int
	shared driver.Shared // nil for a mapping
}

// Alloc returns zeroed memory that can be exported in each of the given ways, or an error. IPC needs
// another allocator than FD and Fabric, and cannot be combined with them.
func Alloc(dev *device.Device, size int, methods ...Method) (*Memory, error) {
	if err := driver.CheckSize(size); err != nil {
		return nil, err
	}
	m := &Memory{size: size}
	var err error
	m.owned, err = driver.Adopt(dev, func(d driver.Device) (_ io.Closer, err error) {
		m.shared, err = d.AllocShared(size, methods)
		m.memory = m.shared
		return m.memory, err
	})
	if err != nil {
		return nil, fmt.Errorf("allocating %d bytes to share: %w", size, err)
	}
	return m, nil
}

// Import maps an exported allocation. It does not close the handle's File, nor need it afterwards.
func Import(dev *device.Device, h Handle) (*Memory, error) {
	m := &Memory{size: h.Size}
	var err error
	m.owned, err = driver.Adopt(dev, func(d driver.Device) (_ io.Closer, err error) {
		if driver.CheckSize(h.Size) != nil {
			return nil, fmt.Errorf("the handle says %d bytes", h.Size)
		}
		if h.Method == FD && h.File == nil {
			return nil, errors.New("the handle has no descriptor")
		}
		m.memory, err = d.Import(h)
		return m.memory, err
	})
	if err != nil {
		return nil, fmt.Errorf("importing by %.20s: %w", h.Method, err)
	}
	return m, nil
}

// Export returns a handle to memory from Alloc. The caller closes its File, if it has one.
func (m *Memory) Export(method Method) (h Handle, err error) {
	if m.shared == nil {
		return Handle{}, errors.New("only its owner can export memory")
	}
	err = m.owned.Use(func() error {
		h, err = m.shared.Export(method)
		return err
	})
	if err != nil {
		return Handle{}, fmt.Errorf("exporting by %s: %w", method, err)
	}
	return h, nil
}

// Ptr returns the address at which the device sees the memory.
func (m *Memory) Ptr() device.Ptr { return device.Ptr(m.memory.Ptr()) }

// Size returns the size that Alloc was given, or that of an imported handle, which may be larger.
func (m *Memory) Size() int { return m.size }

// Close unmaps the memory. On a GPU it can wait for running kernels. It may be called again.
func (m *Memory) Close() error { return m.owned.Close() }
