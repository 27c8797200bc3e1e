package hostdev

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"structs"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/multipeer/multipeer/internal/abi/dl"
	"github.com/multipeer/multipeer/internal/backend/driver"
)

// These mirror multipeer/host/module.h.
const moduleVersion = 3

type (
	launchRequest struct {
		_           structs.HostLayout
		grid, block [3]uint32
		sharedBytes uint64
		args        *byte
		kernel      *byte
	}
	kernelEntry struct {
		_          structs.HostLayout
		name       *byte
		run        uintptr
		paramSizes *uint32
		paramKinds *driver.ParamKind
		paramCount uint32
	}
	moduleTable struct {
		_           structs.HostLayout
		version     uint32
		kernelCount uint32
		kernels     *kernelEntry
	}
)

type module struct {
	dev     *Device
	kernels map[string]*kernel
	unload  func() error
}

// Link returns the module at table, which a function made by MULTIPEER_HOST_MODULE returned.
func (d *Device) Link(table unsafe.Pointer) (driver.Module, error) {
	return d.link((*moduleTable)(table), func() error { return nil })
}

func (d *Device) link(table *moduleTable, unload func() error) (driver.Module, error) {
	if table.version != moduleVersion {
		return nil, fmt.Errorf("the kernels were built with version %d of the host runtime, not %d; rebuild them", table.version, moduleVersion)
	}
	m := &module{dev: d, kernels: map[string]*kernel{}, unload: unload}
	for _, entry := range unsafe.Slice(table.kernels, table.kernelCount) {
		k := &kernel{name: entry.name}
		kinds := unsafe.Slice(entry.paramKinds, entry.paramCount)
		for i, size := range unsafe.Slice(entry.paramSizes, entry.paramCount) {
			k.params = append(k.params, driver.Param{Kind: kinds[i], Size: int(size)})
		}
		purego.RegisterFunc(&k.run, entry.run)
		m.kernels[dl.String(k.name)] = k
	}
	return m, nil
}

func (m *module) Close() error    { return m.dev.retire(m.unload) }
func (m *module) Names() []string { return slices.Sorted(maps.Keys(m.kernels)) }

func (m *module) Kernel(name string) (driver.Kernel, error) {
	if k := m.kernels[name]; k != nil {
		return k, nil
	}
	return nil, driver.ErrNoKernel
}

type kernel struct {
	name   *byte
	params []driver.Param
	run    func(*launchRequest) string
}

func (k *kernel) Params() ([]driver.Param, bool)  { return k.params, true }
func (*kernel) MaxBlock() int                     { return maxBlock }
func (*kernel) MaxSharedMemory() int              { return maxSharedMemory }
func (*kernel) MaxResident(int, int) (int, error) { return residentBlocks, nil }

// call runs the kernel to its end.
func (k *kernel) call(l driver.Launch) error {
	request := launchRequest{grid: l.Grid, block: l.Block, sharedBytes: uint64(l.SharedMemory), args: unsafe.SliceData(l.Args), kernel: k.name}
	var pins runtime.Pinner
	defer pins.Unpin()
	pins.Pin(request.args)
	runtime.LockOSThread() // the text of a failure belongs to the thread
	defer runtime.UnlockOSThread()
	if failure := k.run(&request); failure != "" {
		return fmt.Errorf("kernel %s: %s", dl.String(k.name), failure)
	}
	return nil
}
