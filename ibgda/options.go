package ibgda

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/layout"
)

// A Doorbell says who tells an mlx5 NIC of new requests.
type Doorbell string

// The choices of doorbell.
const (
	DoorbellAuto Doorbell = "auto" // the kernel if the GPU may map it and its stores arrive, else the CPU
	DoorbellGPU  Doorbell = "gpu"
	DoorbellCPU  Doorbell = "cpu"
)

// Options are one rank's settings for RDMA. A zero field takes the value of the variable named beside
// it, or else its default. Ranks may differ in them.
type Options struct {
	// Rails is the number of NIC pairs to each peer, from 1, the default, to 4. Two ranks use the
	// smaller of their numbers, or as many as work. If both ask for several, Exchange connects them, and
	// not their first request. MULTIPEER_IB_RAILS.
	Rails int
	// QueuePairs is the most queue pairs on each rail, from 1 to 64: 4 by default. Two ranks use the smaller.
	// Channel c takes queue pair c % (Rails × QueuePairs), and neighbouring queue pairs are on different rails.
	// MULTIPEER_IB_QUEUE_PAIRS.
	QueuePairs int
	// DirectQueues is how many queue pairs the kernels may get under ibgda, for all peers that connect at first
	// use together: from 1 to 16,384, and 128 by default. The proxy serves the peers that come after those.
	// MULTIPEER_IB_DIRECT_QUEUES.
	DirectQueues int
	// PoolBytes is the most device memory that is lent to the messages from those peers, up to 64 GiB: 64 MiB by
	// default. Channels that come after it is used up get host memory, and are slower. MULTIPEER_IB_POOL.
	PoolBytes int
	// QueueDepth is how many requests each holds, a power of two from 64 to 8,192: 256 by default.
	// MULTIPEER_IB_QUEUE_DEPTH.
	QueueDepth int
	// Doorbell is [DoorbellAuto] by default. MULTIPEER_IB_DOORBELL.
	Doorbell Doorbell
	// StrictOrdering keeps all of a NIC's accesses to this rank's memory in order on PCIe, and not only those to counters and
	// atomics. That is slower. MULTIPEER_IB_RELAXED_ORDERING=off.
	StrictOrdering bool
	// NoDataDirect keeps a NIC from using a second PCIe function that it has on the GPU's switch. MULTIPEER_IB_DATA_DIRECT=off.
	NoDataDirect bool

	// PartitionKey names an InfiniBand partition, with or without its membership bit: by default the
	// first of the port's table. MULTIPEER_IB_PKEY.
	PartitionKey int
	// ServiceLevel is from 0 to 15. MULTIPEER_IB_SL.
	ServiceLevel int
	// TrafficClass is from 0 to 255: on RoCE, four times the DSCP. MULTIPEER_IB_TC.
	TrafficClass int
	// GIDIndex, unless nil, replaces the choice of the port's address. MULTIPEER_IB_GID_INDEX.
	GIDIndex *int
	// AckTimeout is n, from 1 to 31, where a NIC waits 4.096 us x 2^n for an answer: 20 by default.
	// MULTIPEER_IB_TIMEOUT.
	AckTimeout int
	// Retries is how often it then tries again, from 1 to 7, the default. MULTIPEER_IB_RETRIES.
	Retries int
}

// WithEnv returns o with each zero field filled from its variable or its default. It is an error if a
// value is out of range or cannot be read.
func (o Options) WithEnv() (Options, error) {
	var errs []error
	resolve := func(field *int, name string, v env.Var, fallback, low, high int) {
		var err error
		if *field == 0 {
			*field, err = env.Parse(v, fallback, func(text string) (int, error) { return parseNumber(text, low, high) })
		} else if *field < low || *field > high {
			err = fmt.Errorf("%s is %d; want from %d to %d", name, *field, low, high)
		}
		errs = append(errs, err)
	}
	resolve(&o.Rails, "Rails", env.IBRails, 1, 1, layout.MaxRails)
	resolve(&o.QueuePairs, "QueuePairs", env.IBQueuePairs, 4, 1, 64)
	resolve(&o.DirectQueues, "DirectQueues", env.IBDirectQueues, 128, 1, 16384)
	resolve(&o.QueueDepth, "QueueDepth", env.IBQueueDepth, 256, 64, 8192)
	resolve(&o.PartitionKey, "PartitionKey", env.IBPKey, 0, 0, 0xffff)
	resolve(&o.ServiceLevel, "ServiceLevel", env.IBSL, 0, 0, 15)
	resolve(&o.TrafficClass, "TrafficClass", env.IBTC, 0, 0, 255)
	resolve(&o.AckTimeout, "AckTimeout", env.IBTimeout, 20, 1, 31)
	resolve(&o.Retries, "Retries", env.IBRetries, 7, 1, 7)
	if o.QueueDepth&(o.QueueDepth-1) != 0 {
		errs = append(errs, fmt.Errorf("QueueDepth (%s) is %d; want a power of two", env.IBQueueDepth, o.QueueDepth))
	}
	turnOff := func(field *bool, v env.Var) {
		if !*field {
			on, err := v.Bool(true)
			*field, errs = !on, append(errs, err)
		}
	}
	turnOff(&o.StrictOrdering, env.IBRelaxedOrdering)
	turnOff(&o.NoDataDirect, env.IBDataDirect)
	errs = append(errs, o.resolvePool(), o.resolveGIDIndex(), o.resolveDoorbell())
	return o, errors.Join(errs...)
}

func (o *Options) resolvePool() (err error) {
	const most = 64 * env.GiB
	size := env.ByteSize(o.PoolBytes)
	if size == 0 {
		size, err = env.Parse(env.IBPool, 64*env.MiB, env.ParseByteSize)
	}
	if o.PoolBytes = int(size); err == nil && (size < 1 || size > most) {
		err = fmt.Errorf("PoolBytes (%s) is %d; want from 1 to %v", env.IBPool, o.PoolBytes, most)
	}
	return err
}

func (o *Options) resolveGIDIndex() (err error) {
	if o.GIDIndex == nil {
		o.GIDIndex, err = env.Parse(env.IBGIDIndex, nil, func(text string) (*int, error) {
			index, err := parseNumber(text, 0, 255)
			return &index, err
		})
	} else if index := *o.GIDIndex; index < 0 || index > 255 {
		err = fmt.Errorf("GIDIndex is %d; want from 0 to 255", index)
	}
	return err
}

func (o *Options) resolveDoorbell() error {
	switch o.Doorbell {
	case DoorbellAuto, DoorbellGPU, DoorbellCPU:
		return nil
	case "":
		choice, err := env.IBDoorbell.Choice("", string(DoorbellAuto), string(DoorbellGPU), string(DoorbellCPU))
		o.Doorbell = cmp.Or(Doorbell(choice), DoorbellAuto)
		return err
	}
	return fmt.Errorf("the Doorbell is %.50q; want auto, gpu or cpu", o.Doorbell)
}

// parseNumber reads decimal, or hexadecimal after 0x, which is how partition keys are written.
func parseNumber(text string, low, high int) (int, error) {
	base := 10
	if digits, ok := strings.CutPrefix(strings.ToLower(text), "0x"); ok {
		text, base = digits, 16
	}
	n, err := strconv.ParseUint(text, base, 16)
	if err != nil || int(n) < low || int(n) > high {
		return 0, fmt.Errorf("want a whole number from %d to %d", low, high)
	}
	return int(n), nil
}
