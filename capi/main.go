// Command capi is libmultipeer.so: the C interface that include/multipeer.h declares, and the NCCL
// network plugin. They are one library because a process can hold only one Go runtime.
//
//	go build -buildmode=c-shared -tags purego_nvml -o libmultipeer.so ./capi
package main

// main never runs: a shared library needs it only to link.
func main() {}
