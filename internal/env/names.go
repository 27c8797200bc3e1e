// Package env reads the MULTIPEER_* environment variables.
//
// Values are read at each call, with surrounding space removed, and an empty value counts as unset.
// Every error names its variable.
package env

// A Var is the name of one of multipeer's environment variables.
type Var string

const prefix = "MULTIPEER_"

// A Declaration is a variable and what it means.
type Declaration struct {
	Var     Var
	Meaning string
}

// All is the one list of the variables. The command's help and [Unknown] read it, and a test compares the manual
// with it.
var All []Declaration

func declare(suffix, meaning string) Var {
	v := Var(prefix + suffix)
	All = append(All, Declaration{v, meaning})
	return v
}

// The job.
var (
	Rank         = declare("RANK", "this process's rank, in a job started by hand")
	Size         = declare("SIZE", "the number of ranks in that job")
	LocalRank    = declare("LOCAL_RANK", "the rank's number among the ranks of its host")
	Addr         = declare("ADDR", "host:port on which rank 0 listens")
	ListenFD     = declare("LISTEN_FD", "a descriptor, inherited by rank 0, that already listens on that address")
	Token        = declare("TOKEN", "the job's secret")
	HostID       = declare("HOST_ID", "overrides the host's identity")
	Timeout      = declare("TIMEOUT", "deadline of set-up, and the silence after which a rank is lost")
	WaitTimeout  = declare("WAIT_TIMEOUT", "deadline of a wait on a live peer, or off")
	Debug        = declare("DEBUG", "what is logged: warn, info or debug")
	Check        = declare("CHECK", "whether kernels are checked for mistakes: on or off")
	SocketIfname = declare("SOCKET_IFNAME", "filter of network interfaces")
	PMIxLib      = declare("PMIX_LIB", "path of libpmix, where it cannot be found otherwise")
)

// The device and the choice of transports.
var (
	Device       = declare("DEVICE", "where kernels run: auto, cuda or host")
	CacheDir     = declare("CACHE_DIR", "where compiled kernels are kept, or off")
	Network      = declare("NETWORK", "the network transports allowed")
	IBHCA        = declare("IB_HCA", "filter of RDMA NICs")
	NICMap       = declare("NIC_MAP", "explicit NICs for GPUs")
	P2P          = declare("P2P", "whether this rank maps its peers' memory")
	SHM          = declare("SHM", "whether unmapped ranks of a host use shared host memory")
	MNNVL        = declare("MNNVL", "multi-node NVLink: auto, on or off")
	MNNVLCluster = declare("MNNVL_CLUSTER", "overrides the fabric's cluster UUID")
	MNNVLClique  = declare("MNNVL_CLIQUE", "overrides the fabric's clique id")
	NVLRanks     = declare("NVL_RANKS", "the only ranks that this rank may map")
	Sharing      = declare("SHARING", "the ways of sharing memory allowed")
	ProxySpin    = declare("PROXY_SPIN", "how long a proxy keeps its core after traffic")
)

// RDMA.
var (
	IBRails           = declare("IB_RAILS", "pairs of NICs to each peer")
	IBQueuePairs      = declare("IB_QUEUE_PAIRS", "queue pairs on each rail")
	IBDirectQueues    = declare("IB_DIRECT_QUEUES", "queue pairs that kernels may get for all peers together")
	IBPool            = declare("IB_POOL", "the most device memory that a rank lends to incoming messages")
	IBQueueDepth      = declare("IB_QUEUE_DEPTH", "requests in each queue pair")
	IBDoorbell        = declare("IB_DOORBELL", "who rings an mlx5 NIC: auto, gpu or cpu")
	IBRelaxedOrdering = declare("IB_RELAXED_ORDERING", "whether a NIC's accesses to data may pass each other on PCIe")
	IBDataDirect      = declare("IB_DATA_DIRECT", "whether a ConnectX-8 may use its own way to the GPU")
	IBPKey            = declare("IB_PKEY", "the InfiniBand partition")
	IBSL              = declare("IB_SL", "the InfiniBand service level")
	IBTC              = declare("IB_TC", "the traffic class")
	IBGIDIndex        = declare("IB_GID_INDEX", "replaces the choice of a port's address")
	IBTimeout         = declare("IB_TIMEOUT", "the exponent of a NIC's wait for an answer")
	IBRetries         = declare("IB_RETRIES", "how often a NIC then tries again")
)

// The tcp transport.
var (
	TCPFlows   = declare("TCP_FLOWS", "data connections to each peer")
	TCPThreads = declare("TCP_THREADS", "threads that serve the data connections")
	TCPChunk   = declare("TCP_CHUNK", "the size at which transfers are cut")
	TCPPool    = declare("TCP_POOL", "the most pinned memory that a process lends to incoming messages")
	TCPInline  = declare("TCP_INLINE", "the most that travels on the control connection")
)
