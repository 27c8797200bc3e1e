package collective

import (
	"embed"
	"fmt"
	"math"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/prebuilt"
)

//go:generate ../internal/backend/prebuilt/generate.sh within.cu sm_80 cubins
//go:generate ../internal/backend/prebuilt/generate.sh across.cu sm_80 cubins
//go:generate ../internal/backend/prebuilt/generate.sh messages.cu sm_80 cubins

var (
	//go:embed ptx/within.sm_80.ptx
	withinPTX []byte
	//go:embed ptx/across.sm_80.ptx
	acrossPTX []byte
	//go:embed ptx/messages.sm_80.ptx
	messagePTX []byte
	//go:embed cubin
	cubins embed.FS

	withinCode  = prebuilt.Code{SM80: withinPTX, Cubins: cubins, Name: "within"}
	acrossCode  = prebuilt.Code{SM80: acrossPTX, Cubins: cubins, Name: "across"}
	messageCode = prebuilt.Code{SM80: messagePTX, Cubins: cubins, Name: "messages"}
)

// gpuThreads is the kernels' launch bound.
const gpuThreads = 512

// kernels are those of one communicator's stream calls.
type kernels struct {
	packets, large           kernelSet // the same across domains
	uneven, sendRecv, upload *device.Kernel

	threads int
	fit     int // how many blocks of any of them the device runs at once
}

// A kernelSet has the kernels of one algorithm.
type kernelSet struct {
	general, copies *device.Kernel
	sums            [BFloat16 + 1]*device.Kernel
}

func (k *kernels) forTask(work *task, how choice) *device.Kernel {
	set := &k.packets
	if how.algorithm >= large {
		set = &k.large
	}
	switch {
	case !how.quick:
		return set.general
	case work.Call.gathersOutput():
		return set.copies
	}
	return set.sums[work.Type]
}

func loadKernels(dev *device.Device, across bool) (k *kernels, err error) {
	k = &kernels{threads: gpuThreads, fit: math.MaxInt}
	if dev.Info().Kind == device.Host {
		k.threads = 1 // A host block's threads are fibers, so more of them would gain nothing.
	}
	find := func(code *prebuilt.Code, name string) (kernel *device.Kernel) {
		if err == nil {
			kernel, err = k.find(dev, code, name)
		}
		return kernel
	}
	findSet := func(code *prebuilt.Code, name string) kernelSet {
		set := kernelSet{general: find(code, name), copies: find(code, "quick_"+name+"_copy")}
		for t := range set.sums {
			set.sums[t] = find(code, "quick_"+name+"_"+Type(t).String())
		}
		return set
	}
	if across {
		k.large, k.uneven = findSet(&acrossCode, "across"), find(&acrossCode, "uneven_across")
		k.packets = k.large
	} else {
		k.packets, k.large, k.uneven = findSet(&withinCode, "packets"), findSet(&withinCode, "within"), find(&withinCode, "uneven_within")
	}
	k.sendRecv, k.upload = find(&messageCode, "send_recv"), find(&messageCode, "upload")
	return k, err
}

func (k *kernels) find(dev *device.Device, code *prebuilt.Code, name string) (*device.Kernel, error) {
	module, err := code.Shared(dev)
	if err != nil {
		return nil, fmt.Errorf("cannot load the collectives' kernels: %w", err)
	}
	kernel, err := module.Kernel("mp_collective_" + name)
	if err != nil {
		return nil, err
	}
	fit, err := kernel.MaxResidentBlocks(k.threads, 0)
	k.fit = min(k.fit, fit)
	return kernel, err
}
