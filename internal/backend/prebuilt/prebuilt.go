// Package prebuilt loads kernels that ship inside the program, so that they need no compiler. One
// source serves both devices: generate.sh makes the PTX that a package embeds, and cgo links it in for
// the host.
package prebuilt

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"unsafe"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/backend/hostdev"
)

// The CUDA releases of generate.sh.
const (
	oldestDriver = 12020
	recentDriver = 12090
)

// Code is one source file, built for every device.
type Code struct {
	SM80       []byte
	SM90       []byte         // nil where SM80 would do the same
	SM90Recent []byte         // by the recent release; nil where that gains nothing
	Host       unsafe.Pointer // what a function made by MULTIPEER_HOST_MODULE returned

	Cubins fs.FS  // has the folder cubin, or is nil
	Name   string // of the source, by which its cubins are found
}

// Load loads the code on a device.
func (c *Code) Load(dev *device.Device) (*device.Module, error) {
	if dev.Info().Kind == device.Host {
		return c.link(dev)
	}
	ptx, err := c.ptxFor(dev.Info())
	if err != nil {
		return nil, err
	}
	// A cubin runs on one generation of GPU. The driver compiles the PTX for any other, or if it refuses the cubin.
	if cubin, err := c.cubinFor(dev.Info().Major); err == nil {
		if module, err := dev.Load(cubin); err == nil {
			return module, nil
		}
	}
	return dev.Load(ptx)
}

func (c *Code) cubinFor(major int) ([]byte, error) {
	if c.Cubins == nil {
		return nil, fs.ErrNotExist
	}
	file, err := c.Cubins.Open(fmt.Sprintf("cubin/%s.sm_%d0.gz", c.Name, major))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	cubin, err := gzip.NewReader(file)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(cubin)
}

// Shared loads the code at the first call for a device, and returns that module from then on. It is closed with the device.
func (c *Code) Shared(dev *device.Device) (*device.Module, error) {
	return core.Once(core.Of(dev), c, func() (*device.Module, error) { return c.Load(dev) })
}

func (c *Code) ptxFor(gpu device.Info) ([]byte, error) {
	switch {
	case gpu.DriverVersion < oldestDriver:
		return nil, fmt.Errorf("the driver runs CUDA %d.%d and they need 12.2; install driver 535 or later",
			gpu.DriverVersion/1000, gpu.DriverVersion%1000/10)
	case gpu.Major < 8:
		return nil, fmt.Errorf("%s is sm_%d%d and they need sm_80 or later; MULTIPEER_DEVICE=host runs them on the CPU",
			gpu.Name, gpu.Major, gpu.Minor)
	case gpu.Major > 8 && gpu.DriverVersion >= recentDriver && c.SM90Recent != nil:
		return c.SM90Recent, nil
	case gpu.Major == 8 || gpu.Major == 12 || c.SM90 == nil: // on sm_120 the bulk loads of that release are slow, and cost much memory
		return c.SM80, nil
	}
	return c.SM90, nil
}

func (c *Code) link(dev *device.Device) (*device.Module, error) {
	linked, err := core.Create(core.Of(dev), "the module", func(d driver.Device) (driver.Module, error) {
		host, ok := d.(*hostdev.Device)
		if !ok || c.Host == nil {
			return nil, errors.New("they were not linked in for the host device; build with CGO_ENABLED=1 and g++")
		}
		return host.Link(c.Host)
	})
	if err != nil {
		return nil, err
	}
	m := new(device.Module)
	*core.Of(m) = linked
	return m, nil
}
