package doctor

import (
	"fmt"
	"slices"

	"github.com/multipeer/multipeer/mnnvl"
)

type findings []Finding

func (f *findings) addIf(holds bool, problem, remedy string) {
	if holds {
		*f = append(*f, Finding{problem, remedy})
	}
}

func (e *examination) gpuNeeds() (f findings) {
	f.addIf(e.cuda.Err != nil, "CUDA offers no GPU", "install NVIDIA's driver, give a container its GPUs, and check CUDA_VISIBLE_DEVICES")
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
