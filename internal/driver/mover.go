package driver

import (
	"io"
	"sync/atomic"
)

// A Mover is a proxy's stream of copies between pinned memory and a GPU. They run in order, even while
// kernels fill every SM. It is for one goroutine, and its calls neither wait nor allocate.
//
// Upload, Download and Store return the value that Progress reaches when the copy is done. A Commit must
// follow them, and reports their errors.
type Mover interface {
	io.Closer

	Upload(dst uint64, src []byte) uint64
	Download(dst []byte, src uint64) uint64
	// Store writes an aligned word of 4 or 8 bytes in one piece, which an Upload does not promise.
	Store(dst, value uint64, size int) uint64

	// Commit has the GPU raise Progress after the copies so far. After an error the Mover does nothing.
	Commit() error
	Progress() *atomic.Uint64
}
