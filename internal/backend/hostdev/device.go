// Package hostdev is the host device: memory shared between processes, and kernels on CPU threads.
// The kernels' side of it is multipeer/host/runtime.h.
package hostdev

import (
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/backend/driver"
)

// The limits of a launch. The first two mirror the runtime, and the last is an H100's.
const (
	maxBlock        = 1024
	residentBlocks  = 1024
	maxSharedMemory = 227 << 10
)

// A Device is the host as a [driver.Device].
type Device struct {
	mu   sync.Mutex
	busy map[*stream]bool
}

// Open returns a new host device.
func Open() (*Device, error) {
	if !haveCgo {
		return nil, &driver.NotSupportedError{What: "this program was built without cgo, so it has no host device; build it with CGO_ENABLED=1 and g++"}
	}
	reportCrashes()
	return &Device{busy: map[*stream]bool{}}, nil
}

// Close implements [driver.Device]. Kernels that still run keep their code and memory.
func (*Device) Close() error { return nil }

// Info implements [driver.Device].
func (*Device) Info() driver.Info {
	var sys unix.Sysinfo_t
	_ = unix.Sysinfo(&sys) // fails only for a bad pointer
	return driver.Info{
		Kind: driver.Host, Name: "CPU (" + runtime.GOARCH + ")", SMs: runtime.NumCPU(),
		MaxSharedMemory: maxSharedMemory, Memory: sys.Totalram * uint64(sys.Unit),
	}
}

// GPUs implements [driver.Device].
func (*Device) GPUs() ([]driver.Info, error) { return nil, nil }

// Peer implements [driver.Device]. The host's only peer is the host, which has no UUID.
func (*Device) Peer(uuid string) (driver.Peer, error) {
	return driver.Peer{Visible: uuid == "", Access: uuid == "", Atomics: uuid == ""}, nil
}

// SyncProcess implements [driver.Device]. No other library has streams on the host.
func (*Device) SyncProcess() error { return nil }

// BesideCaptures implements [driver.Device].
func (*Device) BesideCaptures(f func() error) error { return f() }

// BorrowStream implements [driver.Device].
func (d *Device) BorrowStream(handle uintptr) (driver.Stream, error) { return d.WrapStream(handle) }

// WrapStream implements [driver.Device].
func (*Device) WrapStream(uintptr) (driver.Stream, error) {
	return nil, &driver.NotSupportedError{What: "the host device cannot use a CUDA stream; call NewStream"}
}

// Load implements [driver.Device].
func (*Device) Load([]byte) (driver.Module, error) {
	return nil, &driver.NotSupportedError{What: "the host device cannot run PTX or a cubin; pass the source to Compile"}
}

// retire calls free once the work that is queued now has ended: at once, with its error, if there is
// none. Taking memory or code from under a kernel would crash the process.
func (d *Device) retire(free func() error) error {
	var waiting atomic.Int32
	waiting.Store(1)
	leave := func() error {
		if waiting.Add(-1) > 0 {
			return nil
		}
		return free()
	}
	d.mu.Lock()
	for s := range d.busy {
		waiting.Add(1)
		s.queue = append(s.queue, task{run: leave, always: true})
	}
	d.mu.Unlock()
	return leave()
}
