//go:build !cgo

package calls

import "unsafe"

func hostKernels() unsafe.Pointer { return nil }
