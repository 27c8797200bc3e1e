package transport

import "time"

// Greeting is what ranks compare in New.
type Greeting = greeting

// ProtocolVersion is this build's.
const ProtocolVersion = protocolVersion

// SetCloseWait shortens Close without making the control plane impatient, as Config.Timeout would.
func (t *MultiPeerTransport) SetCloseWait(d time.Duration) { t.closeWait = d }
