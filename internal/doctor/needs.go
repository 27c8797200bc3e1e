package doctor

import (
	"fmt"
	"slices"

	"github.com/multipeer/multipeer/internal/probe"
	"github.com/multipeer/multipeer/mnnvl"
	"github.com/multipeer/multipeer/topology"
)

// minLockedMemory tells a distribution's default, of 8 MiB at most, from a limit that was set for RDMA.
const minLockedMemory = 64 << 20

type findings []Finding

func (f *findings) addIf(holds bool, problem, remedy string) {
	if holds {
		*f = append(*f, Finding{problem, remedy})
	}
}

func (e *examination) gpuNeeds() (f findings) {
	f.addIf(e.cudaErr != nil, "CUDA offers no GPU", "install NVIDIA's driver, give a container its GPUs, and check CUDA_VISIBLE_DEVICES")
	return f
}

func (e *examination) mappingNeeds() (f findings) {
	f.addIf(e.settings.P2P != nil && !*e.settings.P2P, "MULTIPEER_P2P is off", "unset the variable")
	return f
}

func (e *examination) fabricNeeds() findings {
	f := slices.Concat(e.gpuNeeds(), e.mappingNeeds())
	f.addIf(e.settings.MNNVL == mnnvl.Off, "MULTIPEER_MNNVL is off", "unset the variable")
	expected := e.fabricDetail() != ""
	for _, gpu := range e.machine.GPUs {
		f.addIf(gpu.NoFabric != "", fmt.Sprintf("GPU %d: %s", gpu.Index, gpu.NoFabric), "check the fabric manager, and Fabric in nvidia-smi -q")
		expected = expected || gpu.NoFabric != ""
	}
	f.addIf(!expected, "no GPU is part of a multi-node NVLink fabric", "none: it takes a rack such as GB200 NVL72")
	f.addIf(expected && !e.sys.Files.HasIMEXChannel(), "no IMEX channel in /dev/nvidia-caps-imex-channels",
		"run nvidia-imex, create a channel, and pass it into the container")
	return f
}

func (e *examination) verbsNeeds() (f findings) {
	nics := e.machine.NICs
	f.addIf(len(nics) == 0, "no RDMA NIC in /sys/class/infiniband", "load the NIC's RDMA driver, as with modprobe mlx5_ib")
	if !slices.ContainsFunc(nics, func(nic topology.NIC) bool { return nic.Unusable == "" }) {
		for _, nic := range nics {
			f.addIf(true, nic.Label()+": "+nic.Unusable, nicRemedy(nic))
		}
	}
	f.addIf(!e.sys.HasLibrary(probe.LibVerbs), probe.LibVerbs+" is missing", "install rdma-core (libibverbs1)")
	limit, limited := e.sys.Files.LockedMemoryLimit()
	f.addIf(limited && limit < minLockedMemory, fmt.Sprintf("locked memory is limited to %d KiB", limit>>10),
		"run ulimit -l unlimited, or start the container with --ulimit memlock=-1")
	return f
}

func nicRemedy(nic topology.NIC) string {
	switch {
	case nic.State != "active":
		return "check the cable and the switch port, and on InfiniBand the subnet manager"
	case nic.Link == "":
		return "none: this NIC cannot carry RDMA for multipeer"
	case nic.GID == "":
		return "give the NIC's interface an IP address in this network namespace"
	}
	return "pass /dev/infiniband into the container, load ib_uverbs, and check MULTIPEER_IB_HCA"
}

func (e *examination) ibgdaNeeds() findings {
	f := slices.Concat(e.gpuNeeds(), e.verbsNeeds())
	usable := e.nicDetail(func(topology.NIC) bool { return true }) != ""
	f.addIf(usable && e.nicDetail(isMLX5) == "", "no usable NIC has the driver mlx5_core", "use verbs: only ConnectX and BlueField NICs can be driven by a GPU")
	f.addIf(!e.sys.HasLibrary(probe.LibMLX5), probe.LibMLX5+" is missing", "install rdma-core's providers (ibverbs-providers)")
	f.addIf(e.cudaErr == nil && e.sys.Files.GPUDirect() == "", "NICs cannot reach GPU memory: neither nvidia_peermem nor dma-buf is there",
		"modprobe nvidia_peermem, or use NVIDIA's open kernel modules on Linux 5.12 or later")
	return f
}
