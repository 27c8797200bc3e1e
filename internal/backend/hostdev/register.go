package hostdev

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/backend/driver"
)

// exportable holds each allocation of the process that has a descriptor.
var exportable allocations

type allocations struct {
	mu        sync.Mutex
	byAddress []*memory
}

// search returns the index of the allocation that holds an address, or where one would go. The caller holds mu.
func (a *allocations) search(ptr uint64) (int, bool) {
	return slices.BinarySearchFunc(a.byAddress, ptr, func(m *memory, ptr uint64) int {
		if ptr-m.Ptr() < uint64(m.Size()) {
			return 0
		}
		return cmp.Compare(m.Ptr(), ptr)
	})
}

func (a *allocations) add(m *memory) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i, _ := a.search(m.Ptr())
	a.byAddress = slices.Insert(a.byAddress, i, m)
}

func (a *allocations) remove(m *memory) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if i, found := a.search(m.Ptr()); found {
		a.byAddress = slices.Delete(a.byAddress, i, i+1)
	}
}

func (a *allocations) at(ptr uint64) *memory {
	a.mu.Lock()
	defer a.mu.Unlock()
	if i, found := a.search(ptr); found {
		return a.byAddress[i]
	}
	return nil
}

// Register implements [driver.Sharer].
func (d *Device) Register(ptr uint64, size int) ([]driver.Shared, error) {
	if m := exportable.at(ptr); m != nil {
		return d.registerAllocated(m, int(ptr-m.Ptr())+size)
	}
	// Any other memory serves the ranks of this process, and the network.
	before := ptr % uint64(os.Getpagesize())
	if ptr == before || unix.Msync(bytesAt(ptr-before, int(before)+size), unix.MS_ASYNC) != nil {
		return nil, errors.New("the range is not all mapped")
	}
	return []driver.Shared{d.adopt(mapping{bytes: bytesAt(ptr, size), foreign: true})}, nil
}

// registerAllocated registers memory that this package has allocated, up to the offset end.
func (d *Device) registerAllocated(owner *memory, end int) ([]driver.Shared, error) {
	if end > len(owner.bytes) {
		return nil, fmt.Errorf("the range ends %d bytes past its allocation", end-len(owner.bytes))
	}
	mapped, err := direct.Retain(owner.key)
	if err != nil {
		return nil, err
	}
	return []driver.Shared{&memory{mapping: mapped, dev: d, key: owner.key, file: owner.file, borrowed: true}}, nil
}
