// Package kernel holds the kernel behind the host's calls of NVSHMEM's API. It has no Go code: capi/install.sh puts
// the generated files into that API's library.
package kernel

//go:generate ../../../internal/backend/prebuilt/generate.sh call.cu sm_80 cubins
