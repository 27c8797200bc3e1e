// Package kernels holds the kernels of check and bench, and runs them on a transport. One source
// serves both devices: cgo links it in for the host, and for GPUs it is embedded as PTX.
package kernels

import (
	_ "embed"
	"fmt"

	"github.com/multipeer/multipeer/device"
)

//go:generate ./generate.sh

// Name names a kernel. The source documents its parameters; Runner.Run supplies the first two.
type Name string

// The kernels.
const (
	Check             Name = "mp_check"
	Locate            Name = "mp_locate"
	Put               Name = "mp_put"
	Get               Name = "mp_get"
	SendRecv          Name = "mp_sendrecv"
	PingPongSendRecv  Name = "mp_pingpong_sendrecv"
	PingPongPutSignal Name = "mp_pingpong_putsignal"

	fill   Name = "mp_fill"
	verify Name = "mp_verify"
)

var names = []Name{Check, Locate, Put, Get, SendRecv, PingPongSendRecv, PingPongPutSignal, fill, verify}

var (
	//go:embed ptx/sm_80.ptx
	ptx80 []byte
	//go:embed ptx/sm_90.ptx
	ptx90 []byte
)

// oldestDriver is the CUDA release of generate.sh.
const oldestDriver = 12020

func load(dev *device.Device) (*device.Module, error) {
	info := dev.Info()
	if info.Kind == device.Host {
		return loadOnHost(dev)
	}
	ptx, err := ptxFor(info)
	if err != nil {
		return nil, err
	}
	return dev.Load(ptx)
}

func ptxFor(gpu device.Info) ([]byte, error) {
	switch {
	case gpu.DriverVersion < oldestDriver:
		return nil, fmt.Errorf("the driver runs CUDA %d.%d and they need 12.2; install driver 535 or later",
			gpu.DriverVersion/1000, gpu.DriverVersion%1000/10)
	case gpu.Major < 8:
		return nil, fmt.Errorf("%s is sm_%d%d and they need sm_80 or later; --device host runs them on the CPU",
			gpu.Name, gpu.Major, gpu.Minor)
	case gpu.Major == 8:
		return ptx80, nil
	}
	return ptx90, nil
}

// Shape is the size of a launch.
type Shape struct {
	Blocks, Threads int
	Scratch         int  // bytes of shared memory that each block lends to its copies
	Resident        bool // whether its blocks wait for a peer's
}

// scratchBytes is multipeer::kScratchBytes.
const scratchBytes = 193 << 10

// CopyShape returns the shape in which that many blocks copy fastest on a device.
func CopyShape(info device.Info, blocks int) Shape {
	switch {
	case info.Kind == device.Host: // More threads would only take turns.
		return Shape{Blocks: blocks, Threads: 1}
	case info.Major < 9: // There is no bulk copy engine.
		return Shape{Blocks: blocks, Threads: 1024}
	}
	return Shape{Blocks: blocks, Threads: 1024, Scratch: min(scratchBytes, info.MaxSharedMemory)}
}
