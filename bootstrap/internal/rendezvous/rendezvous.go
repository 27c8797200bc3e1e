// Package rendezvous turns processes that know rank 0's address and a secret into a mesh.
//
// Each rank connects to rank 0, the root, and says where it listens. The root checks the ranks against
// each other and tells them which are missing. When all are there it gives each the addresses of its
// neighbours and a fresh secret, and the connections close. From then on the root is a rank like any other.
// The ranks other than the root are called members. A member whose connection is reset or falls silent comes back on a
// new one: see return.go.
package rendezvous

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/wire"
)

// reminderPeriod is how often a waiting rank logs who is missing.
const reminderPeriod = 10 * time.Second

// A Rank describes the process that comes to a meeting.
type Rank struct {
	Rank, Size int
	Timeout    time.Duration // the silence after which the mesh counts a rank as lost
	Log        *slog.Logger
	// OneHost says that all ranks are on this host. Otherwise a loopback address is never advertised,
	// even if it reached the root: many hosts resolve their own name to one.
	OneHost bool
	// Err is why this rank cannot take part. It still comes, so that all ranks fail at once and say why.
	Err error
	// Missing, if it is not nil, is kept up to date with the names of the ranks that have yet to come.
	Missing *atomic.Value
}

func (r Rank) noteMissing(ranks string) {
	if r.Missing != nil {
		r.Missing.Store(ranks)
	}
}

// A Result is a rank's place in the job.
type Result struct {
	Mesh      *control.Mesh
	Addrs     []netip.Addr // at which the others reach this rank
	LocalRank int          // the number of lower ranks on this machine
}

// A hello is a member's first frame. Its fields keep their meaning in all versions.
type hello struct {
	Version int    `json:"version"`
	Rank    int    `json:"rank"`
	Size    int    `json:"size"`
	Host    string `json:"host"`
	PID     int    `json:"pid"`
	Machine string `json:"machine"`
	// Visit is the same in all tries of one call of Join, which Try counts.
	Visit string `json:"visit"`
	Try   int    `json:"try"`
}

func (r Rank) hello() hello {
	return hello{Version: wire.Version, Rank: r.Rank, Size: r.Size, Host: errmsg.Host(), PID: os.Getpid(), Machine: machine()}
}

// machine tells hosts apart even when they share a name, and joins the containers of one host.
func machine() string {
	return fmt.Sprintf("%.256s", cmp.Or(env.HostID.Get(), bootID(), errmsg.Host()))
}

var bootID = sync.OnceValue(func() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return string(id)
})

func (h hello) String() string { return errmsg.Rank(h.Rank, h.Host) }

// A memberMessage is any later frame from a member.
type memberMessage struct {
	Endpoint *wire.Endpoint `json:"endpoint,omitempty"`
	Error    string         `json:"error,omitempty"` // why the member has no endpoint
	GivingUp bool           `json:"giving_up,omitempty"`
}

// A rootMessage is any frame from the root. One with Failure or Secret is the last.
type rootMessage struct {
	Missing   string                `json:"missing,omitempty"`
	Failure   *failure              `json:"failure,omitempty"`
	Secret    []byte                `json:"secret,omitempty"`
	Peers     map[int]wire.Endpoint `json:"peers,omitempty"`
	LocalRank int                   `json:"local_rank,omitempty"`
}

// A failure is the reason, the same on all ranks, why a meeting has failed.
type failure struct {
	Text string `json:"text"`
	Late bool   `json:"late,omitempty"`
}

func failf(format string, args ...any) *failure { return &failure{Text: fmt.Sprintf(format, args...)} }

func (f *failure) Error() string { return errmsg.Text(f.Text) }

func (f *failure) Is(target error) bool { return f.Late && target == context.DeadlineExceeded }

// listen opens the rank's listener for the mesh, given the addresses of its connections in the meeting.
func (r Rank) listen(ctx context.Context, used []netip.Addr) (*net.TCPListener, wire.Endpoint, error) {
	if r.Err != nil {
		return nil, wire.Endpoint{}, r.Err
	}
	used = slices.DeleteFunc(used, func(a netip.Addr) bool { return a.Zone() != "" || a.IsLoopback() && !r.OneHost })
	slices.SortFunc(used, netip.Addr.Compare)
	addrs, err := wire.ChooseAddrs(slices.Compact(used)...)
	if err != nil {
		return nil, wire.Endpoint{}, err
	}
	return wire.Listen(ctx, addrs)
}

// connect builds the mesh from the root's last message. It calls linked once all ranks are in the mesh, and no rank
// returns before all have done so.
func (r Rank) connect(ctx context.Context, l *net.TCPListener, own wire.Endpoint, msg rootMessage, linked func()) (Result, error) {
	m, err := control.ConnectMesh(ctx, control.MeshConfig{
		Rank: r.Rank, Size: r.Size, Listener: l, Endpoint: own, Peers: msg.Peers, Secret: msg.Secret, Timeout: r.Timeout,
	})
	if err != nil {
		return Result{}, err
	}
	linked()
	if _, err := m.AllGather(ctx, "meet", nil); err != nil {
		m.Close()
		return Result{}, err
	}
	return Result{Mesh: m, Addrs: own.Addrs, LocalRank: msg.LocalRank}, nil
}
