//go:build !cgo

package kernels

import "unsafe"

func hostKernels() unsafe.Pointer { return nil }
