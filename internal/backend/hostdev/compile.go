package hostdev

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/abi/dl"
	"github.com/multipeer/multipeer/internal/backend/buildcache"
	"github.com/multipeer/multipeer/internal/backend/driver"
)

// moduleSymbol is the function that returns a compiled library's table.
const moduleSymbol = "multipeer_host_module"

var compileFlags = []string{
	"-std=c++17", "-O2", "-fPIC", "-pthread",
	"-fno-strict-aliasing",            // kernels cast pointers as freely as nvcc lets them
	"-fvisibility=hidden",             // each library has a runtime of its own, and can be unloaded
	"-Werror=frame-larger-than=98304", // a lane's stack has 128 KiB
}

// Compile implements [driver.Device].
func (d *Device) Compile(ctx context.Context, src driver.Source) (driver.Module, error) {
	library, err := Build(ctx, src)
	if err != nil {
		return nil, err
	}
	return d.open(library)
}

// KernelNames lists the kernels of a library from Build.
func KernelNames(library []byte) ([]string, error) {
	m, err := new(Device).open(library)
	if err != nil {
		return nil, err
	}
	return m.Names(), m.Close()
}

// open loads a library from memory. Each load is then a library of its own, with its own variables as
// on a GPU, and works where the temporary folder is mounted noexec.
func (d *Device) open(library []byte) (driver.Module, error) {
	fd, err := unix.MemfdCreate("multipeer-kernels", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "compiled kernels")
	defer file.Close() // the loader has its own mapping
	if _, err := file.Write(library); err != nil {
		return nil, err
	}
	lib, err := dl.OpenFile(file)
	if err != nil {
		return nil, err
	}
	var table func() *moduleTable
	if err := lib.Func(&table, moduleSymbol); err != nil {
		return nil, errors.Join(err, lib.Close())
	}
	m, err := d.link(table(), lib.Close)
	if err != nil {
		return nil, errors.Join(err, lib.Close())
	}
	return m, nil
}

// Build compiles src to a shared library that exports its kernels.
func Build(ctx context.Context, src driver.Source) ([]byte, error) {
	cxx := strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CXX")), "g++"))
	if _, err := exec.LookPath(cxx[0]); err != nil {
		return nil, &driver.NotSupportedError{What: "the host device needs a C++ compiler; install g++ or set CXX", Cause: err}
	}
	version, err := run(ctx, "", cxx, "--version")
	if err != nil {
		return nil, err
	}
	inputs := []any{scanVersion, runtime.GOARCH, cxx, string(version), compileFlags, src}
	return buildcache.Get(ctx, inputs, func() (library []byte, err error) {
		dir, err := os.MkdirTemp("", "multipeer-")
		if err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
		return build(ctx, dir, slices.Concat(cxx, compileFlags), src)
	})
}

// build preprocesses src, finds its kernels there, where macros cannot hide them, and compiles that
// text with a table of them.
func build(ctx context.Context, dir string, cxx []string, src driver.Source) ([]byte, error) {
	files := []driver.File{{Name: "main.cc", Text: fmt.Sprintf("#line 1 %q\n%s\n\n%s", src.Name, src.Text, moduleTemplate)}}
	for _, h := range src.Headers {
		files = append(files, driver.File{Name: filepath.Join("include", h.Name), Text: h.Text})
	}
	if err := driver.WriteFiles(dir, files); err != nil {
		return nil, err
	}
	args := []string{"-E", "-Iinclude", "-Iinclude/multipeer/host/toolkit", "-include", "multipeer/host/cuda.h",
		"-D__global__=" + globalMarker, "-D__shared__=" + sharedMarker}
	for _, define := range src.Defines {
		args = append(args, "-D"+define)
	}
	preprocessed, err := run(ctx, dir, cxx, append(args, "main.cc")...)
	if err != nil {
		return nil, err
	}
	text, err := export(string(preprocessed))
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(dir, "main.ii"), []byte(text), 0o600); err != nil {
		return nil, err
	}
	if _, err := run(ctx, dir, cxx, "-shared", "-Wl,-z,defs", "-Wl,--as-needed", "main.ii", "-o", "main.so"); err != nil {
		return nil, err
	}
	return os.ReadFile(filepath.Join(dir, "main.so"))
}

// run returns the compiler's output, or an error with its messages.
func run(ctx context.Context, dir string, cxx []string, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, cxx[0], slices.Concat(cxx[1:], args)...)
	cmd.Dir = dir
	if dir != "" {
		cmd.Env = append(os.Environ(), "TMPDIR="+dir) // so that a killed compiler leaves nothing
	}
	// The compiler has children, which must end with it.
	cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	cmd.WaitDelay = 30 * time.Second // it also bounds reading the output of a compiler that has succeeded
	var messages bytes.Buffer
	cmd.Stderr = &messages
	out, err := cmd.Output()
	switch {
	case err == nil:
		return out, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	}
	return nil, fmt.Errorf("%s: %w\n%.16000s", cxx[0], err, bytes.TrimSpace(messages.Bytes()))
}
