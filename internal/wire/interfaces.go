package wire

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/multipeer/multipeer/internal/env"
)

// Loopback is the address of ranks that all live on one host.
var Loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// ChooseAddrs returns the addresses that this rank should advertise, best first.
//
// Those are the addresses that other hosts are likeliest to reach, of the interfaces that MULTIPEER_SOCKET_IFNAME allows.
// Proven addresses are known to work for some rank, as the one that reached rank 0 is. They come first. If the
// first is a loopback address, the job is on one host and needs no others.
func ChooseAddrs(proven ...netip.Addr) ([]netip.Addr, error) {
	filter, err := env.Parse(env.SocketIfname, env.NameFilter{}, env.ParseNameFilter)
	if err != nil {
		return nil, err
	}
	if filter.IsZero() && len(proven) > 0 && proven[0].IsLoopback() {
		return proven, nil
	}
	all, err := Interfaces()
	if err != nil {
		return nil, err
	}
	return choose(all, filter, proven)
}

// An Interface is one address of an interface that is up.
type Interface struct {
	Name string
	Addr netip.Addr
}

// Interfaces returns this host's addresses, in the kernel's order.
func Interfaces() ([]Interface, error) {
	all, err := hostAddrs()
	if err != nil {
		return nil, fmt.Errorf("cannot list the network interfaces: %w", err)
	}
	return all, nil
}

func hostAddrs() ([]Interface, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var all []Interface
	for _, ifc := range interfaces {
		if ifc.Flags&net.FlagUp == 0 || ifc.Flags&net.FlagRunning == 0 {
			continue
		}
		addrs, err := ifc.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addrs {
			// A link-local IPv6 address means nothing without the name of the dialer's interface.
			if p, err := netip.ParsePrefix(a.String()); err == nil && (p.Addr().Is4() || !p.Addr().IsLinkLocalUnicast()) {
				all = append(all, Interface{ifc.Name, p.Addr()})
			}
		}
	}
	return all, nil
}

func choose(all []Interface, filter env.NameFilter, proven []netip.Addr) ([]netip.Addr, error) {
	if len(all) == 0 {
		return nil, errors.New("no network interface is up, not even loopback")
	}
	allowed := slices.DeleteFunc(slices.Clone(all), func(a Interface) bool { return !filter.Match(a.Name) })
	if len(allowed) == 0 {
		var names []string
		for _, a := range all {
			names = append(names, a.Name)
		}
		return nil, env.SocketIfname.Errorf("leaves none of the interfaces that are up and have an address: %s",
			strings.Join(slices.Compact(names), ", "))
	}
	slices.SortStableFunc(allowed, LikeliestFirst)
	proven = slices.DeleteFunc(slices.Clone(proven), func(addr netip.Addr) bool {
		return !filter.IsZero() && !slices.ContainsFunc(allowed, func(a Interface) bool { return a.Addr == addr })
	})
	if len(proven) > 0 {
		return withOtherInterfaces(proven, allowed), nil
	}
	if allowed[0].Addr.IsLoopback() {
		return []netip.Addr{allowed[0].Addr}, nil
	}
	var addrs []netip.Addr
	for _, a := range allowed {
		if !a.Addr.IsLoopback() && len(addrs) < MaxAddrs {
			addrs = append(addrs, a.Addr)
		}
	}
	return addrs, nil
}

// withOtherInterfaces adds an address for each further interface that may lead to another host. On hosts that
// are cabled to each other with no switch, each peer can use only one of them.
func withOtherInterfaces(addrs []netip.Addr, allowed []Interface) []netip.Addr {
	if addrs[0].IsLoopback() {
		return addrs
	}
	covered := map[string]bool{}
	for _, a := range allowed {
		covered[a.Name] = covered[a.Name] || slices.Contains(addrs, a.Addr)
	}
	for _, a := range allowed {
		if !covered[a.Name] && !a.Addr.IsLoopback() && !a.staysOnHost() && len(addrs) < MaxAddrs {
			addrs, covered[a.Name] = append(addrs, a.Addr), true
		}
	}
	return addrs
}

// hostOnly holds the prefixes of interfaces that seldom lead to another host.
var hostOnly = []string{"docker", "br-", "veth", "virbr", "cni", "podman", "lxc", "lxd", "kube-", "nodelocaldns"}

func (a Interface) staysOnHost() bool {
	return a.Addr.IsLinkLocalUnicast() || slices.ContainsFunc(hostOnly, func(p string) bool { return strings.HasPrefix(a.Name, p) })
}

// LikeliestFirst sorts first the addresses that another host is likeliest to reach.
func LikeliestFirst(a, b Interface) int { return cmp.Compare(a.penalty(), b.penalty()) }

// penalty is lower for an address that another host is likelier to reach.
func (a Interface) penalty() int {
	penalty := 0
	if a.Addr.Is6() {
		penalty++
	}
	if a.staysOnHost() {
		penalty += 2
	}
	if a.Addr.IsLoopback() {
		penalty += 4
	}
	return penalty
}
