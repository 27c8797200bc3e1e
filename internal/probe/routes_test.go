package probe

import (
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
)

// encode lays out values of fixed size as the kernel does.
func encode(values ...any) (data []byte) {
	for _, v := range values {
		data, _ = binary.Append(data, binary.NativeEndian, v)
	}
	return data
}

func attr(kind uint16, values ...any) []byte {
	body := encode(values...)
	return encode(unix.RtAttr{Len: uint16(unix.SizeofRtAttr + len(body)), Type: kind}, body)
}

func route(kind, prefixLen uint8, attrs ...any) []byte {
	body := encode(unix.RtMsg{Family: unix.AF_INET, Dst_len: prefixLen, Type: kind}, encode(attrs...))
	return encode(unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + len(body)), Type: unix.RTM_NEWROUTE}, body)
}

func TestParseRoutes(t *testing.T) {
	network, router := []byte{10, 1, 0, 0}, attr(unix.RTA_GATEWAY, []byte{10, 1, 0, 1})
	hop := func(index int32) []byte { return encode(unix.RtNexthop{Len: 16, Ifindex: index}, router) }
	dump := encode(
		route(unix.RTN_UNICAST, 24, attr(unix.RTA_DST, network), attr(unix.RTA_OIF, uint32(2))),
		route(unix.RTN_LOCAL, 32, attr(unix.RTA_DST, network), attr(unix.RTA_OIF, uint32(2))),
		route(unix.RTN_UNICAST, 0, router, attr(unix.RTA_OIF, uint32(3))),
		route(unix.RTN_UNICAST, 0, attr(unix.RTA_MULTIPATH, hop(2), hop(3))),
	)
	assert.Equal(t, []Route{
		{Interface: "a", To: netip.MustParsePrefix("10.1.0.0/24")},
		{Interface: "b", Gateway: true},
		{Interface: "a", Gateway: true},
		{Interface: "b", Gateway: true},
	}, parseRoutes(dump, map[uint32]string{2: "a", 3: "b"}))
}
