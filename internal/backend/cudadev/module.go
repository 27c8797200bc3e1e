package cudadev

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/abi/cuda"
	"github.com/multipeer/multipeer/internal/backend/driver"
)

type module struct {
	object[cuda.Module]
	names    []string
	declared map[string][]driver.Param
	kernels  map[string]*kernel
}

// Load also readies every kernel that the image names. Left to itself the driver would load a kernel
// at its first launch, and that waits for running kernels, which may be waiting for this one.
func (d *primary) Load(image []byte) (driver.Module, error) {
	names, err := kernelNames(image)
	if err != nil {
		return nil, err
	}
	m := &module{object: object[cuda.Module]{dev: d}, names: names, declared: declaredParams(image), kernels: map[string]*kernel{}}
	return m, d.build(&m.undo, func() error {
		if err := m.create(func(h *cuda.Module) error { return d.loadImage(h, image) }, d.cu.ModuleUnload); err != nil {
			return err
		}
		for _, name := range names {
			if m.kernels[name], err = m.ready(name); err != nil {
				return fmt.Errorf("kernel %s: %w", name, err)
			}
		}
		return nil
	})
}

func (d *primary) loadImage(m *cuda.Module, image []byte) error {
	log := make([]byte, 16<<10)
	var pins runtime.Pinner
	defer pins.Unpin()
	pins.Pin(&log[0])
	options := []int32{cuda.JITErrorLog, cuda.JITErrorLogSize}
	values := []uintptr{uintptr(unsafe.Pointer(&log[0])), uintptr(len(log) - 1)}
	terminated := append(slices.Clip(image), 0)
	err := d.cu.ModuleLoadDataEx(m, unsafe.Pointer(&terminated[0]), uint32(len(options)), &options[0], &values[0])
	switch {
	case errors.Is(err, cuda.ErrPTXVersion):
		err = fmt.Errorf("%w; build it with CUDA %d.%d or earlier, or update the driver", err, d.DriverVersion/1000, d.DriverVersion%1000/10)
	case errors.Is(err, cuda.ErrNoBinaryForGPU):
		err = fmt.Errorf("%w; build it for sm_%d%d", err, d.Major, d.Minor)
	}
	if messages := strings.TrimSpace(unix.ByteSliceToString(log)); err != nil && messages != "" {
		return fmt.Errorf("%w\n%s", err, messages)
	}
	return err
}

func (m *module) Names() []string { return m.names }

func (m *module) Kernel(name string) (driver.Kernel, error) {
	k := m.kernels[name]
	if k != nil {
		return k, nil
	}
	err := m.dev.do(func() (err error) { // a fat binary does not list its kernels
		k, err = m.ready(name)
		return err
	})
	if errors.Is(err, cuda.ErrNotFound) {
		return nil, driver.ErrNoKernel
	}
	return k, err
}

type kernel struct {
	dev           *primary
	handle        cuda.Function
	params        []driver.Param
	known         bool // whether params is
	maxBlock      int
	maxShared     int
	canStartEarly bool
}

// ready loads a kernel, and does now all else that could make its launch wait or fail.
func (m *module) ready(name string) (*kernel, error) {
	cu, k := m.dev.cu, &kernel{dev: m.dev}
	if err := cu.ModuleGetFunction(&k.handle, m.handle, name); err != nil {
		return nil, err
	}
	var threads, static, local, builtFor int32
	err := errors.Join(
		cu.FuncGetAttribute(&threads, cuda.FuncMaxThreads, k.handle),
		cu.FuncGetAttribute(&static, cuda.FuncStaticShared, k.handle),
		cu.FuncGetAttribute(&local, cuda.FuncLocalBytes, k.handle),
		cu.FuncGetAttribute(&builtFor, cuda.FuncPTXVersion, k.handle))
	if err != nil {
		return nil, err
	}
	k.maxBlock, k.maxShared = int(threads), m.dev.MaxSharedMemory-int(static)
	k.canStartEarly = builtFor >= 90 && m.dev.DriverVersion >= 12030 // graphs capture such a launch from that release on
	// This only lifts the limit of 48 KiB. What a launch takes is what it asks for.
	if err := cu.FuncSetAttribute(k.handle, cuda.FuncMaxDynamicShared, int32(k.maxShared)); err != nil {
		return nil, err
	}
	if err := m.growStacks(uint64(local)); err != nil {
		return nil, err
	}
	k.params, k.known = m.declared[name]
	return k, k.readParams()
}

// stackLimit keeps one rank of a process from lowering the limit that another has just raised.
var stackLimit sync.Mutex

// growStacks spares a launch from doing so, for which it would wait for every running kernel.
func (m *module) growStacks(bytes uint64) error {
	stackLimit.Lock()
	defer stackLimit.Unlock()
	var now uint64
	if err := m.dev.cu.CtxGetLimit(&now, cuda.LimitStackSize); err != nil || now >= bytes {
		return err
	}
	return m.dev.cu.CtxSetLimit(cuda.LimitStackSize, bytes)
}

// readParams asks for one parameter's size after another, as the driver does not tell their number. What
// the PTX declares stands only if it agrees.
func (k *kernel) readParams() error {
	if k.dev.cu.FuncGetParamInfo == nil {
		return nil
	}
	var told []driver.Param
	for {
		var offset, size uint64
		err := k.dev.cu.FuncGetParamInfo(k.handle, uint64(len(told)), &offset, &size)
		if errors.Is(err, cuda.ErrInvalidValue) {
			break
		}
		if err != nil {
			return err
		}
		told = append(told, driver.Param{Size: int(size)})
	}
	if !slices.EqualFunc(told, k.params, func(a, b driver.Param) bool { return a.Size == b.Size }) {
		k.params = told
	}
	k.known = true
	return nil
}

func (k *kernel) Params() ([]driver.Param, bool) { return k.params, k.known }
func (k *kernel) MaxBlock() int                  { return k.maxBlock }
func (k *kernel) MaxSharedMemory() int           { return k.maxShared }

func (k *kernel) MaxResident(threads, sharedMemory int) (int, error) {
	var perSM int32
	err := k.dev.do(func() error { return k.dev.cu.MaxActiveBlocks(&perSM, k.handle, int32(threads), uint64(sharedMemory)) })
	return int(perSM) * k.dev.SMs, err
}
