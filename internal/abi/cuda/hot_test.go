package cuda

import (
	"testing"
	"unsafe"

	"github.com/multipeer/multipeer/internal/testkit/abitest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

func TestABIOfHotStreams(t *testing.T) {
	abitest.Check(t, abitest.Header{Include: []string{"cuda.h", "cudaTypedefs.h"}, Dirs: []string{testenv.CUDAInclude(t, "cuda.h")}},
		abitest.Func[func(*rowCopy, Stream)]("cuMemcpy2DAsync_v2"),
		abitest.Func[func(Stream, uint32, *Store, uint32)]("cuStreamBatchMemOp_v2"),
		abitest.Struct[Store]("CUstreamBatchMemOpParams", "operation", "writeValue.operation", "address", "writeValue.address",
			"value", "writeValue.value64"),
		abitest.Struct[rowCopy]("CUDA_MEMCPY2D", "SrcType", "srcMemoryType", "SrcHost", "srcHost", "SrcPitch", "srcPitch",
			"DstType", "dstMemoryType", "DstDevice", "dstDevice", "DstPitch", "dstPitch", "Width", "WidthInBytes", "Height", "Height"),
		// CUDA 13's header has moved on to a version that drivers for CUDA 12 lack.
		abitest.Func[func(*Ptr, *Ptr, *uint64, uint64, *copyAttributes, *uint64, uint64, *uint64, Stream)]("*PFN_cuMemcpyBatchAsync_v12080{}"),
		abitest.Func[func(*launchConfig, Function, *unsafe.Pointer, *unsafe.Pointer)]("cuLaunchKernelEx"),
		abitest.Struct[launchConfig]("CUlaunchConfig", "GridX", "gridDimX", "GridY", "gridDimY", "GridZ", "gridDimZ",
			"BlockX", "blockDimX", "BlockY", "blockDimY", "BlockZ", "blockDimZ",
			"Shared", "sharedMemBytes", "Stream", "hStream", "Attributes", "attrs", "Count", "numAttrs"),
		abitest.Struct[launchAttribute]("CUlaunchAttribute", "ID", "id", "Value", "value.programmaticStreamSerializationAllowed"),
		abitest.Const("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", startsEarly.ID),
		abitest.Struct[copyAttributes]("CUmemcpyAttributes", "SrcAccessOrder", "srcAccessOrder", "Flags", "flags"),
		abitest.Const("CU_MEMCPY_SRC_ACCESS_ORDER_STREAM", accessInStreamOrder),
		abitest.Const("CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE", overlapWithCompute),
		abitest.Const("CU_STREAM_MEM_OP_WRITE_VALUE_32", store32),
		abitest.Const("CU_STREAM_MEM_OP_WRITE_VALUE_64", store64),
		abitest.Const("CU_MEMORYTYPE_HOST", memoryHost),
		abitest.Const("CU_LIMIT_PRINTF_FIFO_SIZE", LimitPrintfBuffer),
		abitest.Const("CU_LIMIT_MALLOC_HEAP_SIZE", LimitMallocHeap),
		abitest.Const("CUDA_ERROR_DEVICE_UNAVAILABLE", ErrDeviceUnavailable))
}
