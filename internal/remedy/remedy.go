// Package remedy holds the advice that both a failed set-up and the doctor give.
package remedy

// What to do when RDMA lacks something.
const (
	LibVerbs     = "install rdma-core (libibverbs1)"
	Providers    = "install rdma-core's providers (ibverbs-providers)"
	DeviceNodes  = "pass /dev/infiniband into the container, and load ib_uverbs"
	Port         = "check the cable and the switch port, and on InfiniBand the subnet manager"
	LockedMemory = "run ulimit -l unlimited, or start the container with --ulimit memlock=-1"
	GPUDirect    = "modprobe nvidia_peermem, or use NVIDIA's open kernel modules on Linux 5.12 or later"
	PeerMapping  = `load the nvidia module with NVreg_RegistryDwords="PeerMappingOverride=1;"`
)
