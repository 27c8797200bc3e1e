package cudadev

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/cuda"
	"github.com/multipeer/multipeer/internal/driver"
)

// ipcBlock is the unit in which legacy IPC exports. A smaller allocation would share its block, and
// so expose its neighbours.
const ipcBlock = 2 << 20

// An allocation is memory that can be exported. It lives, and keeps its context open, until its owner
// and every direct importer have closed it.
type allocation struct {
	memory
	key      string // in the library's registry
	size     int
	physical cuda.Allocation
	kinds    int32 // of handle that physical was made for; 0 if the memory is from cuMemAlloc
}

func (d *primary) Space() string { return d.lib.space }

func (d *primary) Methods() []driver.Method {
	methods := []driver.Method{driver.Direct}
	virtual := d.claims(cuda.AttrVirtualMemory)
	if virtual && d.claims(cuda.AttrFDHandles) {
		methods = append(methods, driver.FD)
	}
	methods = append(methods, driver.IPC)
	if virtual && d.claims(cuda.AttrFabricHandles) {
		methods = append(methods, driver.Fabric)
	}
	return methods
}

var handleKinds = map[driver.Method]int32{driver.FD: cuda.HandleFD, driver.Fabric: cuda.HandleFabric}

func (d *primary) AllocShared(size int, methods []driver.Method) (driver.Shared, error) {
	a := &allocation{memory: memory{dev: d}}
	claimed := d.Methods()
	for _, m := range methods {
		if !slices.Contains(claimed, m) {
			return nil, driver.NoMethod("the memory of this "+d.Name, m)
		}
		a.kinds |= handleKinds[m]
	}
	if a.kinds != 0 && slices.Contains(methods, driver.IPC) {
		return nil, driver.NoMethod("memory with a descriptor or a fabric handle", driver.IPC)
	}
	err := d.build(&a.undo, func() error {
		if err := a.allocate(size); err != nil {
			return err
		}
		return d.copier.fill(a.ptr, 0, a.size)
	})
	if err != nil {
		return nil, explainFabric(a.kinds, err)
	}
	d.retain()
	a.key = d.lib.direct.Add(a)
	return a, nil
}

func (a *allocation) allocate(size int) error {
	cu := a.dev.cu
	if a.kinds == 0 {
		a.size = roundUp(size, ipcBlock)
		return a.malloc(a.size)
	}
	prop := cuda.AllocationProp{Type: cuda.AllocationPinned, HandleTypes: a.kinds, Location: a.dev.location()}
	if a.dev.claims(cuda.AttrRDMAWithVMM) {
		prop.RDMACapable = 1
	}
	var granularity uint64
	if err := cu.MemGetAllocationGranularity(&granularity, &prop, cuda.GranularityMinimum); err != nil {
		return err
	}
	a.size = roundUp(size, int(granularity))
	if err := cu.MemCreate(&a.physical, uint64(a.size), &prop, 0); err != nil {
		return err
	}
	a.undo.add(func() error { return cu.MemRelease(a.physical) })
	return a.mapAllocation(a.physical, a.size)
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// explainFabric names the usual cause of a refused fabric handle.
func explainFabric(kinds int32, err error) error {
	if kinds&cuda.HandleFabric == 0 || !errors.Is(err, cuda.ErrNotPermitted) {
		return err
	}
	return &driver.NotSupportedError{What: "no IMEX channel in /dev/nvidia-caps-imex-channels for fabric handles", Cause: err}
}

func (a *allocation) Close() error {
	if !a.dev.lib.direct.Release(a.key) {
		return nil
	}
	return errors.Join(a.memory.Close(), a.dev.Close())
}

func (a *allocation) Export(method driver.Method) (driver.Handle, error) {
	cu, h := a.dev.cu, driver.Handle{Method: method, Size: a.size}
	var (
		fd     int32 = -1
		fabric cuda.FabricHandle
		ipc    cuda.IPCHandle
	)
	err := a.dev.do(func() error {
		switch kind := a.kinds & handleKinds[method]; {
		case method == driver.Direct:
			h.Data = []byte(a.key)
			return nil
		case method == driver.IPC && a.kinds == 0:
			h.Data = ipc.Bytes[:]
			return cu.IPCGetMemHandle(&ipc, a.ptr)
		case kind == cuda.HandleFabric:
			h.Data = fabric[:]
			return explainFabric(kind, cu.MemExport(unsafe.Pointer(&fabric), a.physical, kind, 0))
		case kind == cuda.HandleFD:
			return cu.MemExport(unsafe.Pointer(&fd), a.physical, kind, 0)
		}
		return driver.NoMethod("this allocation", method)
	})
	if fd >= 0 {
		unix.CloseOnExec(int(fd))
		h.File = os.NewFile(uintptr(fd), "GPU memory")
		if err != nil {
			err = errors.Join(err, h.File.Close())
		}
	}
	return h, err
}

func (d *primary) Import(h driver.Handle) (driver.Memory, error) {
	if h.Method == driver.Direct {
		return d.importDirect(h)
	}
	if h.Method != driver.FD && len(h.Data) != len(cuda.FabricHandle{}) {
		return nil, fmt.Errorf("the handle has %d bytes, not %d", len(h.Data), len(cuda.FabricHandle{}))
	}
	m := &memory{dev: d}
	return m, d.build(&m.undo, func() (err error) {
		var physical cuda.Allocation
		switch h.Method {
		case driver.IPC:
			return m.openIPC(cuda.IPCHandle{Bytes: [64]byte(h.Data)})
		case driver.FD:
			err = d.cu.MemImportFD(&physical, h.File.Fd(), cuda.HandleFD)
		case driver.Fabric:
			err = explainFabric(cuda.HandleFabric, d.cu.MemImportFabric(&physical, (*cuda.FabricHandle)(h.Data), cuda.HandleFabric))
		default:
			err = driver.NoMethod("GPU memory", h.Method)
		}
		if err != nil {
			return err
		}
		m.undo.add(func() error { return d.cu.MemRelease(physical) })
		return m.mapAllocation(physical, h.Size)
	})
}

func (m *memory) openIPC(h cuda.IPCHandle) error {
	if err := m.dev.cu.IPCOpenMemHandle(&m.ptr, h, cuda.IPCLazyPeerAccess); err != nil {
		return err
	}
	m.undo.add(func() error { return m.dev.cu.IPCCloseMemHandle(m.ptr) })
	return nil
}

// A borrowed mapping is of an allocation in this process.
type borrowed struct {
	memory
	from *allocation
}

func (b *borrowed) Close() error { return errors.Join(b.memory.Close(), b.from.Close()) }

func (d *primary) importDirect(h driver.Handle) (driver.Memory, error) {
	a, err := d.lib.direct.Retain(string(h.Data))
	if err != nil {
		return nil, err
	}
	b := &borrowed{memory: memory{dev: d, ptr: a.ptr}, from: a}
	err = d.build(&b.undo, func() error {
		switch {
		case h.Size != a.size:
			return driver.WrongSize(h, a.size)
		case a.dev == d:
			return nil
		case a.kinds != 0: // a mapping of its own leaves the owner's untouched, whatever happens to it
			return b.mapAllocation(a.physical, a.size)
		}
		// Access is never disabled again: the context's other users may rely on it too.
		if err := d.cu.CtxEnablePeerAccess(a.dev.ctx, 0); !errors.Is(err, cuda.ErrPeerAlreadyEnabled) {
			return err
		}
		return nil
	})
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return b, nil
}
