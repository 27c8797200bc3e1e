//go:build !cgo

package hostdev

// The built-in kernels come in through cgo, and the device is of little use without them.
const haveCgo = false

func reportCrashes() {}
