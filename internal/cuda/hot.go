package cuda

import (
	"errors"
	"runtime"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/multipeer/multipeer/internal/dl"
)

// A symbol is a function that is called by its address.
type symbol struct {
	name    string
	address uintptr
}

// hotSymbols are the functions of a [HotStream].
type hotSymbols struct{ push, pop, toDevice, toHost, write32, write64 symbol }

func (h *hotSymbols) bind(lib dl.Library) error {
	var errs []error
	find := func(name string) symbol {
		address, err := lib.Address(name)
		errs = append(errs, err)
		return symbol{name, address}
	}
	*h = hotSymbols{
		push: find("cuCtxPushCurrent_v2"), pop: find("cuCtxPopCurrent_v2"),
		toDevice: find("cuMemcpyHtoDAsync_v2"), toHost: find("cuMemcpyDtoHAsync_v2"),
		write32: find("cuStreamWriteValue32_v2"), write64: find("cuStreamWriteValue64_v2"),
	}
	return errors.Join(errs...)
}

// A HotStream queues work on a stream without the reflection and allocations of [Driver]'s functions. It
// makes the context current for each call. Host memory must be pinned. It is for one goroutine.
type HotStream struct {
	driver  *Driver
	context Context
	stream  Stream
	args    [4]uintptr // here, because arguments on the stack would escape to the heap
	popped  Context
}

// Hot returns a HotStream for a stream of the context.
func (d *Driver) Hot(c Context, s Stream) *HotStream {
	return &HotStream{driver: d, context: c, stream: s}
}

// MemcpyToDevice is [Driver.MemcpyToDevice].
func (h *HotStream) MemcpyToDevice(dst Ptr, src []byte) error {
	return h.within(h.driver.hot.toDevice, uintptr(dst), uintptr(unsafe.Pointer(&src[0])), uintptr(len(src)), uintptr(h.stream))
}

// MemcpyToHost is [Driver.MemcpyToHost].
func (h *HotStream) MemcpyToHost(dst []byte, src Ptr) error {
	return h.within(h.driver.hot.toHost, uintptr(unsafe.Pointer(&dst[0])), uintptr(src), uintptr(len(dst)), uintptr(h.stream))
}

// WriteValue stores a word of 4 or 8 bytes, after a system-wide fence for the stream's earlier work.
func (h *HotStream) WriteValue(dst Ptr, value uint64, size int) error {
	write := h.driver.hot.write64
	if size == 4 {
		write = h.driver.hot.write32
	}
	return h.within(write, uintptr(h.stream), uintptr(dst), uintptr(value), 0)
}

func (h *HotStream) within(f symbol, args ...uintptr) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := h.call(h.driver.hot.push, uintptr(h.context)); err != nil {
		return err
	}
	err := h.call(f, args...)
	return errors.Join(err, h.call(h.driver.hot.pop, uintptr(unsafe.Pointer(&h.popped))))
}

func (h *HotStream) call(f symbol, args ...uintptr) error {
	status, _, _ := purego.SyscallN(f.address, h.args[:copy(h.args[:], args)]...)
	if int32(status) != 0 {
		return h.driver.failed(f.name, int32(status))
	}
	return nil
}
