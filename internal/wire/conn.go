// Package wire carries frames over TCP between processes that share a secret.
//
// Each end opens with a greeting: [magic] and a random nonce. Both derive one key for each direction
// from the secret and the two nonces, and all that follows is frames: a 32-bit big-endian length and
// that many bytes, sealed with AES-GCM under a counter. So an end proves that it knows the secret by
// its first frame, the secret never travels, and a recorded connection cannot be played again.
//
// This handshake has no version, and must not change: it is what lets two versions of multipeer tell
// each other that they differ. [Version] travels inside the first frame.
package wire

import (
	"crypto/cipher"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"
)

// Version numbers the messages that ranks exchange in frames. Ranks of one job must agree on it.
const Version = 1

// MaxFrame is the largest payload of a frame: 16 MiB, and room for a header.
const MaxFrame = 16<<20 + 4096

const (
	maxHello  = 4096 // the largest payload accepted from an end that has proved nothing yet
	prefixLen = 4
)

var errForged = errors.New("a frame was not sealed with this job's secret")

// frames holds buffers for frames on their way out.
var frames = sync.Pool{New: func() any { return new([]byte) }}

// A Conn is an authenticated connection. One goroutine may send while another receives.
type Conn struct {
	raw     net.Conn
	in, out direction
}

// A direction is the key and the count of frames of one way of a connection.
type direction struct {
	aead   cipher.AEAD
	frames uint64
}

func (d *direction) nextNonce() []byte {
	d.frames++
	return binary.BigEndian.AppendUint64(make([]byte, 4, 12), d.frames)
}

// seal appends the frame of a payload to buf.
func (d *direction) seal(buf, payload []byte) []byte {
	n := len(payload) + d.aead.Overhead()
	frame := binary.BigEndian.AppendUint32(slices.Grow(buf, prefixLen+n), uint32(n))
	return d.aead.Seal(frame, d.nextNonce(), payload, nil)
}

// open reads one frame whose payload is at most limit bytes long.
func (d *direction) open(r io.Reader, limit int) ([]byte, error) {
	var prefix [prefixLen]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	n := int64(binary.BigEndian.Uint32(prefix[:]))
	if size := n - int64(d.aead.Overhead()); size > int64(limit) {
		return nil, fmt.Errorf("a frame of %d bytes is over the limit of %d", size, limit)
	}
	sealed := make([]byte, n)
	if _, err := io.ReadFull(r, sealed); err != nil {
		return nil, err
	}
	payload, err := d.aead.Open(sealed[:0], d.nextNonce(), sealed, nil)
	if err != nil {
		return nil, errForged
	}
	return payload, nil
}

// Send writes one frame.
func (c *Conn) Send(payload []byte) error {
	if len(payload) > MaxFrame {
		return fmt.Errorf("a frame of %d bytes is over the limit of %d", len(payload), MaxFrame)
	}
	buf, _ := frames.Get().(*[]byte)
	defer frames.Put(buf)
	*buf = c.out.seal((*buf)[:0], payload)
	_, err := c.raw.Write(*buf)
	return err
}

// Receive reads one frame. The caller owns the result. After an error the connection is useless.
func (c *Conn) Receive() ([]byte, error) { return c.in.open(c.raw, MaxFrame) }

// SendJSON writes v as one frame.
func (c *Conn) SendJSON(v any) error {
	payload, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return c.Send(payload)
}

// ReceiveJSON reads one frame into v.
func (c *Conn) ReceiveJSON(v any) error {
	payload, err := c.Receive()
	if err != nil {
		return err
	}
	return json.Unmarshal(payload, v)
}

// SetDeadline bounds pending and later calls, as for a [net.Conn].
func (c *Conn) SetDeadline(t time.Time) {
	_ = c.raw.SetDeadline(t) // fails only on a closed connection, whose calls return anyway
}

// LocalAddr returns the address of this end.
func (c *Conn) LocalAddr() netip.Addr {
	addr, _ := c.raw.LocalAddr().(*net.TCPAddr)
	return addr.AddrPort().Addr().Unmap()
}

// Control calls f with the socket's descriptor. Receive never reads ahead, so after a last frame the socket
// can go on to carry something else.
func (c *Conn) Control(f func(fd uintptr)) error {
	socket, err := c.raw.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	return socket.Control(f)
}

// Close ends the connection and makes pending calls return. What was sent is still delivered.
func (c *Conn) Close() { _ = c.raw.Close() }

// Drop ends a connection whose other end wants nothing more. Unlike Close it leaves no port in
// TIME_WAIT, of which a host that starts many jobs would run out.
func (c *Conn) Drop() {
	if tcp, ok := c.raw.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	c.Close()
}
