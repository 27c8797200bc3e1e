// Command capi is libmultipeer.so: the C interface that include/multipeer.h declares, and the NCCL
// network plugin. They are one library because a process can hold only one Go runtime.
//
//	go build -buildmode=c-shared -tags purego_nvml -o libmultipeer.so ./capi
package main

// The Python package ships the device library's calls for Triton beside this library.
//go:generate sh -c "cd ../python/multipeer/triton && ../../../internal/backend/prebuilt/generate.sh calls.cu sm_80"

// main never runs: a shared library needs it only to link.
func main() {}
