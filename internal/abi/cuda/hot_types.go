package cuda

import (
	"structs"
	"unsafe"
)

// The limits that only kernels need, beside [LimitStackSize].
const (
	LimitPrintfBuffer = 1
	LimitMallocHeap   = 2
)

const (
	memoryHost       = 1
	store32, store64 = 2, 5

	accessInStreamOrder, overlapWithCompute = 1, 1

	// MaxStores is the most that one call of [HotStream.Store] takes.
	MaxStores = 255
)

// A Store is a CUstreamBatchMemOpParams that writes a word.
type Store struct {
	_         structs.HostLayout
	operation int32
	address   Ptr
	value     uint64 // a word of 4 bytes is its low half
	_         [3]uint64
}

// NewStore returns the store of an aligned word of 4 or 8 bytes.
func NewStore(address Ptr, value uint64, size int) Store {
	if size == 4 {
		return Store{operation: store32, address: address, value: value}
	}
	return Store{operation: store64, address: address, value: value}
}

// A copyAttributes is a CUmemcpyAttributes.
type copyAttributes struct {
	_              structs.HostLayout
	SrcAccessOrder int32
	_              [2]Location
	Flags          uint32
}

// A rowCopy is a CUDA_MEMCPY2D from the host to the device.
type rowCopy struct {
	_             structs.HostLayout
	_             [2]uint64
	SrcType       int32
	SrcHost       unsafe.Pointer
	_             [2]uint64
	SrcPitch      uint64
	_             [2]uint64
	DstType       int32
	_             uint64
	DstDevice     Ptr
	_             uint64
	DstPitch      uint64
	Width, Height uint64
}

// A launchConfig is a CUlaunchConfig.
type launchConfig struct {
	_                      structs.HostLayout
	GridX, GridY, GridZ    uint32
	BlockX, BlockY, BlockZ uint32
	Shared                 uint32
	Stream                 Stream
	Attributes             *launchAttribute
	Count                  uint32
}

// A launchAttribute is a CUlaunchAttribute whose value is an int.
type launchAttribute struct {
	_     structs.HostLayout
	ID    int32
	_     int32
	Value int32
	_     [15]int32
}

var startsEarly = &launchAttribute{ID: 6, Value: 1}
