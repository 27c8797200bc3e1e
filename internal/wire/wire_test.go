package wire

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/flynn/noise"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var secret = []byte("the secret of the job")

func listen(t *testing.T) *net.TCPListener {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

// serve starts a listener that welcomes every arrival with its own hello.
func serve(t *testing.T) (*Listener, string, <-chan *Conn) {
	socket := listen(t)
	l := NewListener(socket, secret)
	conns := make(chan *Conn, 8)
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			select {
			case a := <-l.Arrivals():
				defer a.Conn.Close()
				_ = a.Conn.Send(a.Hello) // the dialer notices
				conns <- a.Conn
			case <-t.Context().Done():
				return
			}
		}
	})
	t.Cleanup(func() { wg.Wait(); l.Close() })
	return l, socket.Addr().String(), conns
}

func dial(t *testing.T, addrs ...string) *Conn {
	var welcome string
	c, err := Dial(t.Context(), addrs, secret, "hello", &welcome)
	require.NoError(t, err)
	t.Cleanup(c.Close)
	require.Equal(t, "hello", welcome)
	return c
}

func TestFramesUpToTheLimit(t *testing.T) {
	_, addr, conns := serve(t)
	near, far := dial(t, addr), <-conns
	for _, n := range []int{0, 1, 70000, MaxFrame} {
		sent := bytes.Repeat([]byte{byte(n)}, n)
		result := make(chan error)
		go func() { result <- near.Send(sent) }()
		got, err := far.Receive()
		require.NoError(t, err)
		require.NoError(t, <-result)
		assert.True(t, bytes.Equal(sent, got), "%d bytes", n)
	}
	require.ErrorContains(t, near.Send(make([]byte, MaxFrame+1)), "over the limit")

	_, err := near.raw.Write(binary.BigEndian.AppendUint32(nil, 1<<32-1))
	require.NoError(t, err)
	_, err = far.Receive()
	assert.ErrorContains(t, err, "over the limit")
}

func TestAnotherSecretIsRefused(t *testing.T) {
	l, addr, conns := serve(t)
	_, err := Dial(t.Context(), []string{addr}, []byte("another"), "hello", new(string))
	require.ErrorIs(t, err, ErrRefused)
	assert.Equal(t, 1, l.Refused())
	assert.Empty(t, conns)
}

// tap records what is written to a connection.
type tap struct {
	net.Conn
	written bytes.Buffer
}

func (c *tap) Write(p []byte) (int, error) {
	c.written.Write(p)
	return c.Conn.Write(p)
}

func TestRecordingRevealsNothingAndCannotBeReplayed(t *testing.T) {
	_, addr, conns := serve(t)
	raw, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	defer raw.Close()
	tapped := &tap{Conn: raw}
	c, err := dialerHandshake(tapped, dialerOpening, secret)
	require.NoError(t, err)
	require.NoError(t, c.exchangeHellos("private words", new(string)))
	<-conns
	assert.NotContains(t, tapped.written.String(), string(secret))
	assert.NotContains(t, tapped.written.String(), "private words")

	replay, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	defer replay.Close()
	_, err = replay.Write(tapped.written.Bytes())
	require.NoError(t, err)
	_, _ = io.Copy(io.Discard, replay) // until the listener closes it
	assert.Empty(t, conns)
}

func TestDialPassesSilentAndClosedAddresses(t *testing.T) {
	_, addr, conns := serve(t)
	silent, closing := listen(t), listen(t)
	go func() {
		if c, err := closing.Accept(); err == nil {
			c.Close()
		}
	}()
	dial(t, silent.Addr().String(), closing.Addr().String(), addr, addr)
	<-conns
	assert.Empty(t, conns, "one call of Dial is admitted once")
}

func TestDialTellsWhatWentWrong(t *testing.T) {
	echo := listen(t)
	go func() {
		if c, err := echo.Accept(); err == nil {
			_, _ = io.Copy(c, c)
			c.Close()
		}
	}()
	_, err := Dial(t.Context(), []string{echo.Addr().String()}, secret, "", new(string))
	require.ErrorIs(t, err, ErrForeign)

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = Dial(ctx, []string{listen(t).Addr().String()}, secret, "", new(string))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestAlteredAndRepeatedFramesAreRefused(t *testing.T) {
	_, addr, conns := serve(t)
	near, far := dial(t, addr), <-conns
	tapped := &tap{Conn: near.raw}
	near.raw = tapped
	require.NoError(t, near.Send([]byte("once")))
	_, err := far.Receive()
	require.NoError(t, err)
	altered, err := near.out.Encrypt(appendLength(nil, 1+tagLen), nil, []byte{0})
	require.NoError(t, err)
	altered[prefixLen]++
	for _, frame := range [][]byte{tapped.written.Bytes(), altered} {
		_, err = tapped.Conn.Write(frame)
		require.NoError(t, err)
		_, err = far.Receive()
		require.ErrorIs(t, err, errWrongKey)
	}
}

func TestAnotherHandshakeIsAnotherVersion(t *testing.T) {
	theirs := magic + strings.Repeat("?", len(listenerOpening)-len(magic))
	other := listen(t)
	go func() {
		if c, err := other.Accept(); err == nil {
			_, _ = io.WriteString(c, theirs)
			_, _ = io.Copy(io.Discard, c)
			c.Close()
		}
	}()
	_, err := Dial(t.Context(), []string{other.Addr().String()}, secret, "", new(string))
	require.ErrorIs(t, err, ErrVersion)

	l, addr, _ := serve(t)
	raw, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	defer raw.Close()
	_, err = io.WriteString(raw, theirs)
	require.NoError(t, err)
	answer := make([]byte, len(listenerOpening)+prefixLen)
	_, err = io.ReadFull(raw, answer)
	require.NoError(t, err)
	assert.Equal(t, listenerOpening+"\x00\x00\x00\x00", string(answer), "an empty frame, which every release takes for a refusal")
	assert.Equal(t, raw.LocalAddr().String(), (<-l.OtherVersions()).String())
}

func TestKeyExchangeAgreesWithTheLibrarys(t *testing.T) {
	var x x25519
	mine, err := x.GenerateKeypair(rand.Reader)
	require.NoError(t, err)
	theirs, err := noise.DH25519.GenerateKeypair(rand.Reader)
	require.NoError(t, err)
	want, err := noise.DH25519.DH(theirs.Private, mine.Public)
	require.NoError(t, err)
	got, err := x.DH(mine.Private, theirs.Public)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

// A script is a connection whose other end says what it is told to.
type script struct {
	net.Conn
	says io.Reader
	got  int
}

func (s *script) Read(p []byte) (int, error) { return s.says.Read(p) }

func (s *script) Write(p []byte) (int, error) {
	s.got += len(p)
	return len(p), nil
}

func FuzzHandshake(f *testing.F) {
	for _, opening := range []string{dialerOpening, askerOpening, listenerOpening} {
		f.Add(append(appendLength([]byte(opening), 48), bytes.Repeat([]byte{9}, 48)...))
		f.Add(appendLength([]byte(opening), 1<<31))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		_, err := dialerHandshake(&script{says: bytes.NewReader(stream)}, dialerOpening, secret)
		require.Error(t, err)
		caller := &script{says: bytes.NewReader(stream)}
		if _, asks, err := listenerHandshake(caller, [][]byte{secret}); !asks {
			require.Error(t, err)
			require.Zero(t, caller.got, "a caller without the secret gets nothing that was made with the secret")
		}
	})
}

func TestAnAddressIsTriedAgainThroughAnOutage(t *testing.T) {
	answers := []error{syscall.ENETUNREACH, syscall.ETIMEDOUT, syscall.EHOSTUNREACH, syscall.ECONNREFUSED}
	results := make(chan attempt, len(answers))
	keepTrying(t.Context(), 0, results, func() (_ *Conn, err error) {
		err, answers = answers[0], answers[1:]
		return nil, err
	})
	close(results)
	var told []error
	for a := range results {
		told = append(told, a.err)
	}
	assert.Equal(t, []error{syscall.ENETUNREACH, syscall.EHOSTUNREACH, syscall.ECONNREFUSED}, told)
	assert.True(t, Interrupted(listFailures([]string{"a", "b"}, told[:2])))
	assert.True(t, Interrupted(os.ErrDeadlineExceeded), "a socket can notice the deadline before the context does")
	assert.False(t, Interrupted(listFailures([]string{"a", "b", "c"}, told)))
}

func TestSilenceIsLimitedOnlyInTheHandshake(t *testing.T) {
	_, addr, _ := serve(t)
	require.NoError(t, dial(t, addr).Control(func(fd uintptr) {
		for level, option := range map[int]int{unix.IPPROTO_TCP: unix.TCP_USER_TIMEOUT, unix.SOL_SOCKET: unix.SO_KEEPALIVE} {
			value, _ := unix.GetsockoptInt(int(fd), level, option)
			assert.Zero(t, value)
		}
	}))
}
