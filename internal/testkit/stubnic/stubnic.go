// Package stubnic plays the RDMA NICs of a made-up host for tests, behind a stand-in for libibverbs
// and libmlx5. All such NICs of one process reach each other.
//
// The stand-in is built on the vendor's headers and carries requests out on real memory. It fails the
// test for what a NIC or its library would refuse or get wrong, and for every object that is leaked.
//
// It is as unkind as hardware may be. Writes land late, in pieces and in any order, and pass earlier
// reads and atomics. Queue pairs share doorbell registers. All such choices follow from [Seed].
package stubnic

import (
	"embed"
	"errors"
	"hash/fnv"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/abi/dl"
	"github.com/multipeer/multipeer/internal/backend/driver"
	"github.com/multipeer/multipeer/internal/probe"
	"github.com/multipeer/multipeer/internal/testkit/stub"
	"github.com/multipeer/multipeer/internal/testkit/stubhost"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

//go:embed libverbs
var sources embed.FS

var shared struct {
	sync.Mutex
	world uintptr
}

// NICs are those of one host.
type NICs struct {
	fail func(function string, nth, errno int32)
	set  func(nic, trait string, on bool)

	mu       sync.Mutex
	log      func() string
	excusing bool
}

// Plug installs the libraries on a host, whose NICs must not change afterwards. Call it before all that
// uses them, so that its checks come after their clean-up.
func Plug(tb testing.TB, host *stubhost.Host) *NICs {
	tb.Helper()
	shared.Lock()
	defer shared.Unlock()
	sys := host.System()
	lib := install(tb, sys.LibraryDir)
	n := new(NICs)
	var plug func(world uintptr, root string, seed uint64) uintptr
	var unplug func()
	require.NoError(tb, errors.Join(
		lib.Func(&plug, "stubnic_plug"), lib.Func(&unplug, "stubnic_unplug"),
		lib.Func(&n.fail, "stubnic_fail"), lib.Func(&n.set, "stubnic_set"), lib.Func(&n.log, "stubnic_log")))
	tb.Logf("the stand-in NICs have %s=%d", SeedVariable, Seed())
	name := fnv.New64a()
	_, _ = name.Write([]byte(tb.Name() + sys.Files.Hostname())) // never fails
	shared.world = plug(shared.world, string(sys.Files), Seed()^name.Sum64())
	tb.Cleanup(func() {
		unplug()
		assert.Empty(tb, n.logged("live"), "objects of the NICs were leaked")
		if !n.excusing {
			assert.Empty(tb, n.logged("broke"), "rules of the NICs were broken")
		}
	})
	return n
}

// install loads a new copy of the library, under the names of both real ones.
func install(tb testing.TB, dir string) dl.Library {
	tb.Helper()
	testenv.Header(tb, "infiniband/mlx5dv.h")
	library := stub.Build(tb, sources, "libverbs/libverbs.cc")
	require.NoError(tb, driver.WriteFiles(dir, []driver.File{{Name: probe.LibVerbs, Text: string(library)}}))
	require.NoError(tb, os.Symlink(probe.LibVerbs, filepath.Join(dir, probe.LibMLX5)))
	lib, err := dl.Open(filepath.Join(dir, probe.LibVerbs))
	require.NoError(tb, err)
	return lib
}

// A Trait is a way in which a NIC differs from a healthy ConnectX. None of them shows in sysfs.
type Trait string

// The traits.
const (
	CutOff           Trait = "cut off"    // its packets are lost
	Stalled          Trait = "stalled"    // it sends nothing until it is healed
	Corrupting       Trait = "corrupting" // it flips a bit in each write that it receives
	Down             Trait = "down"
	NoProvider       Trait = "without a provider"
	NoAtomics        Trait = "without atomics"
	BigEndianAtomics Trait = "big-endian atomics"
	WideCompletions  Trait = "wide completions" // of 128 bytes
	LongRings        Trait = "long rings"       // four times as long as usual
	SmallPackets     Trait = "small packets"    // an MTU of 1,024, and only four reads under way
	ShortMessages    Trait = "short messages"   // of 4,096 bytes at most
	Virtual          Trait = "virtual"          // on InfiniBand it needs a global header
	// DataDirect gives it a second function on its PCIe switch.
	DataDirect Trait = "with Data Direct"
	// DeafToGPU loses the kernels' stores to its doorbells, as behind ACS or an IOMMU.
	DeafToGPU Trait = "deaf to the GPU"
	// DeafToDirectQueues serves only the requests that its library has posted.
	DeafToDirectQueues Trait = "deaf to direct queues"
	// These two show only as asynchronous events.
	Crashed      Trait = "crashed"            // it completes nothing any more
	BrokenQueues Trait = "with broken queues" // those that it has at that moment
	// Two NICs reach each other only if they use the same enhancements.
	FewerEnhancements Trait = "fewer enhancements"
	NoEnhancements    Trait = "without enhancements"
	// LateResults lets the result of a read or an atomic reach memory after its completion, as where the two
	// take different ways. It is there once the NIC has read some of that memory.
	LateResults Trait = "late results"
	// ReorderingGPU has late results too. And an atomic does not wait for the writes that the NIC has
	// received, nor show at once: only a read makes them visible.
	ReorderingGPU Trait = "behind a reordering GPU"
	// SlowAtomics leaves so long between an atomic's read and its write that a busy kernel's stores fall in between.
	SlowAtomics Trait = "slow atomics"
	// Hoarding makes every delay last until a rule ends it, so that a missing rule always shows.
	Hoarding Trait = "hoarding"
)

// All stands for every NIC in [NICs.Give] and [NICs.Heal].
const All = ""

// Give gives a NIC a trait.
func (n *NICs) Give(nic string, t Trait) { n.set(nic, string(t), true) }

// Heal takes it away.
func (n *NICs) Heal(nic string, t Trait) { n.set(nic, string(t), false) }

// Fail makes the nth call of a function from now on, or with 0 every call, fail. The function may be
// [stub.AnyCall], which leaves polls out, as their number varies. A call that frees still does so.
func (n *NICs) Fail(function string, nth int, errno syscall.Errno) {
	n.fail(function, int32(nth), int32(errno))
}

// Calls returns the names of the functions called so far, in order, but for posting and polling.
func (n *NICs) Calls() []string { return n.logged("call") }

// Live counts the objects of a kind that exist now, such as "queue pair" or "region".
func (n *NICs) Live(kind string) int {
	return len(slices.DeleteFunc(n.logged("live"), func(k string) bool { return k != kind }))
}

// Injected returns the calls that Fail has made fail.
func (n *NICs) Injected() []string { return n.logged("injected") }

// Paths describes each queue pair that was connected, in order.
func (n *NICs) Paths() []string { return n.logged("path") }

// Enhancements returns the options of each queue pair that was connected, in order and in decimal.
func (n *NICs) Enhancements() []string { return n.logged("enhancements") }

// Sent counts the requests that a NIC has carried out.
func (n *NICs) Sent(nic string) int { return n.count("sent " + nic) }

// Relaxed counts those of them whose memory has relaxed ordering at both ends.
func (n *NICs) Relaxed(nic string) int { return n.count("relaxed " + nic) }

func (n *NICs) count(event string) int {
	count, _ := strconv.Atoi(strings.Join(n.logged(event), ""))
	return count
}

// Broken returns the rules broken so far, and from then on leaves judging them to the test.
func (n *NICs) Broken() []string {
	n.excusing = true
	return n.logged("broke")
}

func (n *NICs) logged(event string) (details []string) {
	n.mu.Lock() // the library has one buffer for its answer
	defer n.mu.Unlock()
	for line := range strings.Lines(n.log()) {
		if detail, ok := strings.CutPrefix(line, event+" "); ok {
			details = append(details, strings.TrimSpace(detail))
		}
	}
	return details
}
