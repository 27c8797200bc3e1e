package probe

import (
	"encoding/binary"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Route leads to a network through an interface.
type Route struct {
	Interface string
	To        netip.Prefix
	Gateway   bool // through a router; otherwise the network is the interface's own
}

// kernelRoutes asks netlink, because RoCE hosts keep a routing table for each NIC and /proc shows only
// the main one. It returns nothing where netlink is closed to the process.
func kernelRoutes() []Route {
	dump, err := syscall.NetlinkRIB(unix.RTM_GETROUTE, unix.AF_UNSPEC)
	if err != nil {
		return nil
	}
	interfaces, _ := net.Interfaces()
	names := map[uint32]string{}
	for _, ifc := range interfaces {
		names[uint32(ifc.Index)] = ifc.Name
	}
	return parseRoutes(dump, names)
}

func parseRoutes(dump []byte, names map[uint32]string) []Route {
	const prefixLenAt, typeAt = 1, 7 // in struct rtmsg
	messages, _ := syscall.ParseNetlinkMessage(dump)
	var routes []Route
	for _, m := range messages {
		if m.Header.Type != unix.RTM_NEWROUTE || len(m.Data) < unix.SizeofRtMsg || m.Data[typeAt] != unix.RTN_UNICAST {
			continue
		}
		var route Route
		attrs, _ := syscall.ParseNetlinkRouteAttr(&m)
		for _, attr := range attrs {
			switch attr.Attr.Type {
			case unix.RTA_DST:
				addr, _ := netip.AddrFromSlice(attr.Value)
				route.To = netip.PrefixFrom(addr, int(m.Data[prefixLenAt]))
			case unix.RTA_OIF:
				route.Interface = names[binary.NativeEndian.Uint32(attr.Value)]
			case unix.RTA_GATEWAY, unix.RTA_VIA:
				route.Gateway = true
			case unix.RTA_MULTIPATH:
				for hops := attr.Value; len(hops) >= unix.SizeofRtNexthop; {
					routes = append(routes, Route{names[binary.NativeEndian.Uint32(hops[4:])], route.To, true})
					size := max(int(binary.NativeEndian.Uint16(hops)), unix.SizeofRtNexthop)
					hops = hops[min(size, len(hops)):]
				}
			}
		}
		if route.Interface != "" {
			routes = append(routes, route)
		}
	}
	return routes
}
