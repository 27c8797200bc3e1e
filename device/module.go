package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/multipeer/multipeer/devicehandle/include"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/errmsg"
)

// A Source is a CUDA C++17 program. Its kernels are its extern "C" __global__ functions.
type Source struct {
	// Name is the file's name in the compiler's messages.
	Name string
	// Text may include <multipeer/device.cuh>, which is built in.
	Text string
	// Headers holds further files to include, by their paths from its root. Only those that end in
	// .h, .hpp, .cuh, .cu, .inc or .inl are read.
	Headers fs.FS
	// Defines holds macros.
	Defines map[string]string
}

// A Module is loaded code.
type Module struct {
	hidden[core.Object[driver.Module]]
}

// Load loads PTX, a cubin or a fat binary on a GPU. Like Compile it can wait for running kernels, so
// load all code before any kernel waits for a peer.
func (d *Device) Load(image []byte) (*Module, error) {
	m, err := d.newModule(func(drv driver.Device) (driver.Module, error) {
		m, err := drv.Load(image)
		return m, driver.BlameArgument(err)
	})
	if err != nil {
		return nil, fmt.Errorf("loading kernels: %w", err)
	}
	return m, nil
}

// Compile builds and loads a program: with NVRTC for a GPU, and with g++ for the host. The result is
// cached on disk, and ranks that compile the same program together do the work once.
func (d *Device) Compile(ctx context.Context, src Source) (*Module, error) {
	src.Name = cmp.Or(src.Name, "kernel.cu")
	src.Defines = d.withCheckMacro(src.Defines)
	m, err := d.newModule(func(drv driver.Device) (driver.Module, error) {
		resolved, err := src.resolve()
		if err = cmp.Or(err, context.Cause(ctx)); err != nil {
			return nil, err
		}
		return drv.Compile(ctx, resolved)
	})
	if err != nil {
		return nil, fmt.Errorf("compiling %s: %w", src.Name, err)
	}
	return m, nil
}

func (d *Device) newModule(load func(driver.Device) (driver.Module, error)) (m *Module, err error) {
	m = new(Module)
	*core.Of(m), err = core.Create(core.Of(d), "the module", load)
	return m, err
}

var macroName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// resolve reads all that the program can include.
func (s Source) resolve() (driver.Source, error) {
	const byteOrderMark = "\ufeff"
	src := driver.Source{Name: s.Name, Text: strings.TrimPrefix(s.Text, byteOrderMark)}
	if len(s.Text) > driver.MaxSourceBytes || strings.ContainsRune(s.Text+s.Name, 0) {
		return src, errmsg.BadArgumentf("the source is not text of at most 64 MiB; compiled code can only be loaded")
	}
	for _, name := range slices.Sorted(maps.Keys(s.Defines)) {
		if !macroName.MatchString(name) || strings.ContainsAny(s.Defines[name], "\x00\r\n") {
			return src, errmsg.BadArgumentf("macro %q must be an identifier, with a value of one line", name)
		}
		src.Defines = append(src.Defines, name+"="+s.Defines[name])
	}
	var err error
	if src.Headers, err = driver.ReadFiles(include.FS, isHeader); err != nil || s.Headers == nil {
		return src, err
	}
	own, err := driver.ReadFiles(s.Headers, func(name string) bool {
		return isHeader(name) && !slices.ContainsFunc(src.Headers, func(f driver.File) bool { return f.Name == name })
	})
	if err != nil {
		return src, errmsg.BadArgumentf("reading its headers: %w", err)
	}
	for _, f := range own {
		src.Headers = append(src.Headers, driver.File{Name: f.Name, Text: strings.TrimPrefix(f.Text, byteOrderMark)})
	}
	return src, nil
}

func isHeader(name string) bool {
	return slices.Contains([]string{".h", ".hpp", ".cuh", ".cu", ".inc", ".inl"}, path.Ext(name))
}

// Close unloads the module once no queued kernel or graph can use it. On a GPU it can wait for
// running kernels.
func (m *Module) Close() error { return core.Of(m).Close() }

// A Kernel can be launched for as long as its module is open.
type Kernel struct {
	hidden[driver.Kernel]
	name   string
	module *core.Resource
}

func (k *Kernel) drv() driver.Kernel { return *core.Of(k) }

// Kernel returns the kernel of that name.
func (m *Module) Kernel(name string) (*Kernel, error) {
	module := core.Of(m)
	k := &Kernel{name: name, module: module.Resource}
	err := module.Use(func() (err error) {
		*core.Of(k), err = module.Driver.Kernel(name)
		return err
	})
	if errors.Is(err, driver.ErrNoKernel) {
		return nil, errmsg.BadArgumentf(`no kernel %q among %.1000s; is it declared extern "C" __global__?`, name, fmt.Sprint(module.Driver.Names()))
	}
	if err != nil {
		return nil, fmt.Errorf("kernel %s: %w", name, err)
	}
	return k, nil
}

// MaxResidentBlocks returns how many blocks of that many threads and bytes of dynamic shared memory
// can run at once, when nothing else runs on the GPU or in this process's MPS share of it.
func (k *Kernel) MaxResidentBlocks(threads, sharedMemory int) (blocks int, err error) {
	if err := k.checkBlock(threads, sharedMemory); err != nil {
		return 0, fmt.Errorf("kernel %s: %w", k.name, err)
	}
	err = k.module.Use(func() error {
		blocks, err = k.drv().MaxResident(threads, sharedMemory)
		return err
	})
	return blocks, err
}

func (k *Kernel) checkBlock(threads, sharedMemory int) error {
	if limit := k.drv().MaxBlock(); threads < 1 || threads > limit {
		return errmsg.BadArgumentf("a block of %d threads: want from 1 to %d", threads, limit)
	}
	if limit := k.drv().MaxSharedMemory(); sharedMemory < 0 || sharedMemory > limit {
		return errmsg.BadArgumentf("%d bytes of shared memory: want from 0 to %d", sharedMemory, limit)
	}
	return nil
}
