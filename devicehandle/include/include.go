// Package include embeds the device library: C++17 headers that nvcc and NVRTC build for a GPU and
// g++ builds for the CPU. Kernels include <multipeer/device.cuh>.
//
// A cgo package that includes the headers must also import this package. Go's build cache watches
// only a package's own folder, and would otherwise miss a change to them.
package include

import "embed"

// FS holds the headers under the names by which they are included, as "multipeer/device.cuh".
//
//go:embed multipeer
var FS embed.FS
