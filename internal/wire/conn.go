// Package wire carries frames over TCP between processes that share a secret.
//
// One process picks its addresses with [ChooseAddrs], opens a socket with [Listen], and accepts on it with a [Listener].
// Another process that knows its [Endpoint] and the secret calls [Dial], and each of them gets a [Conn].
//
// A connection starts with a handshake of the Noise protocol, whose pre-shared key is made from the secret.
// All that follows is frames: a 32-bit big-endian length, and that many bytes encrypted by Noise. Unlike a
// message of the Noise specification, a frame may be longer than 64 KiB.
//
// The handshake should not change, since it lets two versions of multipeer tell each other that they differ.
// [Version] travels inside the first frame.
package wire

import (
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

	"github.com/flynn/noise"
	"golang.org/x/sys/unix"
)

// Version numbers all that multipeer's processes say to each other, on the control plane and on the data plane.
// Raise it with any change to that. It is compared only where processes first meet.
const Version = 9

// MaxFrame is the largest payload of a frame: 16 MiB, and room for a header.
const MaxFrame = 16<<20 + 4096

const (
	maxHello  = 4096 // the largest payload accepted from an end that is not authenticated yet
	prefixLen = 4
	tagLen    = 16 // what encryption adds to a payload
)

var errWrongKey = errors.New("a frame was not encrypted with this job's secret")

// sendBuffers holds the buffers in which Send encrypts.
var sendBuffers = sync.Pool{New: func() any { return new([]byte) }}

// A Conn is an authenticated connection. One goroutine may send while another receives.
type Conn struct {
	raw     net.Conn
	in, out *noise.CipherState
}

func appendLength(buf []byte, n int) []byte { return binary.BigEndian.AppendUint32(buf, uint32(n)) }

// readFrame reads one frame whose payload is at most limit bytes long, and does not decrypt it.
func readFrame(r io.Reader, limit int) ([]byte, error) {
	var prefix [prefixLen]byte
	if _, err := io.ReadFull(r, prefix[:]); err != nil {
		return nil, err
	}
	n := int64(binary.BigEndian.Uint32(prefix[:]))
	if n-tagLen > int64(limit) {
		return nil, fmt.Errorf("a frame of %d bytes is over the limit of %d", n-tagLen, limit)
	}
	frame := make([]byte, n)
	_, err := io.ReadFull(r, frame)
	return frame, err
}

// Send writes one frame.
func (c *Conn) Send(payload []byte) (err error) {
	if len(payload) > MaxFrame {
		return fmt.Errorf("a frame of %d bytes is over the limit of %d", len(payload), MaxFrame)
	}
	buf, _ := sendBuffers.Get().(*[]byte)
	defer sendBuffers.Put(buf)
	n := len(payload) + tagLen
	if *buf, err = c.out.Encrypt(appendLength(slices.Grow((*buf)[:0], prefixLen+n), n), nil, payload); err != nil {
		return err
	}
	_, err = c.raw.Write(*buf)
	return err
}

// Receive reads one frame. The caller owns the result. After an error the connection is useless.
func (c *Conn) Receive() ([]byte, error) { return c.receive(MaxFrame) }

func (c *Conn) receive(limit int) ([]byte, error) {
	frame, err := readFrame(c.raw, limit)
	if err != nil {
		return nil, err
	}
	payload, err := c.in.Decrypt(frame[:0], nil, frame)
	if err != nil {
		return nil, errWrongKey
	}
	return payload, nil
}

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

// RemoteAddr returns the address of the other end.
func (c *Conn) RemoteAddr() netip.AddrPort {
	addr, _ := c.raw.RemoteAddr().(*net.TCPAddr)
	return netip.AddrPortFrom(addr.AddrPort().Addr().Unmap(), addr.AddrPort().Port())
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

// Unreceived reports whether the other host has yet to acknowledge anything that was sent. It acknowledges for a stopped
// process too, while there is room.
func (c *Conn) Unreceived() bool {
	var bytes int // stays zero for a socket that is closed
	_ = c.Control(func(fd uintptr) { bytes, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) })
	return bytes > 0
}

// Close ends the connection and makes pending calls return. What was sent is still delivered.
func (c *Conn) Close() { _ = c.raw.Close() }

// Drop resets a connection whose other end expects no more data. Unlike Close it leaves no port in
// TIME_WAIT, so a host that starts many jobs does not run out of ports.
func (c *Conn) Drop() {
	if tcp, ok := c.raw.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	c.Close()
}
