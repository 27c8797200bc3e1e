package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/topology"
)

//export mp_transport_rank
func mp_transport_rank(t C.mp_transport) C.int {
	return guardInt(func() int { return transports.get(t).Rank() })
}

//export mp_transport_size
func mp_transport_size(t C.mp_transport) C.int {
	return guardInt(func() int { return transports.get(t).Size() })
}

//export mp_transport_nvl_rank
func mp_transport_nvl_rank(t C.mp_transport) C.int {
	return guardInt(func() int { return transports.get(t).NVLRank() })
}

//export mp_transport_nvl_size
func mp_transport_nvl_size(t C.mp_transport) C.int {
	return guardInt(func() int { return transports.get(t).NVLSize() })
}

//export mp_transport_channels
func mp_transport_channels(t C.mp_transport) C.int {
	return guardInt(func() int { return transports.get(t).Channels() })
}

//export mp_transport_signals
func mp_transport_signals(t C.mp_transport) C.int {
	return guardInt(func() int { return transports.get(t).Signals() })
}

//export mp_transport_barriers
func mp_transport_barriers(t C.mp_transport) C.int {
	return guardInt(func() int { return transports.get(t).Barriers() })
}

//export mp_transport_buffered_bytes
func mp_transport_buffered_bytes(t C.mp_transport) C.int64_t {
	return guardValue(-1, func() C.int64_t { return C.int64_t(transports.get(t).BufferedBytes()) })
}

//export mp_transport_gpu
func mp_transport_gpu(t C.mp_transport) C.int {
	return guardInt(func() int {
		if info := transports.get(t).Device().Info(); info.Kind == device.CUDA {
			return info.Ordinal
		}
		return -1
	})
}

//export mp_transport_type
func mp_transport_type(t C.mp_transport, peer C.int) *C.const_char {
	return guardText(func() topology.Transport { return transports.get(t).Type(int(peer)) })
}

//export mp_transport_link
func mp_transport_link(t C.mp_transport, peer C.int) *C.const_char {
	return guardText(func() topology.Link { return transports.get(t).Link(int(peer)) })
}

//export mp_transport_reason
func mp_transport_reason(t C.mp_transport, peer C.int) *C.const_char {
	return guardText(func() string { return transports.get(t).Reason(int(peer)) })
}

//export mp_transport_connected
func mp_transport_connected(t C.mp_transport, peer C.int) C.int {
	return guardInt(func() int {
		if transports.get(t).Connected(int(peer)) {
			return 1
		}
		return 0
	})
}

//export mp_transport_inspect
func mp_transport_inspect(t C.mp_transport, out **C.char) C.mp_result {
	return guard(func() error {
		out := result(out)
		snapshot, err := transports.get(t).Inspect()
		if err != nil {
			return err
		}
		text, err := json.Marshal(snapshot)
		if err == nil {
			*out = C.CString(string(text))
		}
		return err
	})
}
