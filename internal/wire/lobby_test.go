package wire

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSilentStrangersMakeRoomForARank(t *testing.T) {
	const room = 4
	usual := callers.room
	callers.room = func() int { return room }
	t.Cleanup(func() { callers.room = usual })
	_, addr, conns := serve(t)
	admitted := dial(t, addr)
	served := <-conns

	var strangers []net.Conn
	for range room + 2 {
		c, err := net.Dial("tcp", addr)
		require.NoError(t, err)
		t.Cleanup(func() { c.Close() })
		strangers = append(strangers, c)
	}
	dial(t, addr)
	for _, c := range strangers[:3] {
		require.NoError(t, c.SetDeadline(time.Now().Add(handshakeLimit/2)))
		_, err := c.Read(make([]byte, 1))
		require.ErrorIs(t, err, io.EOF)
	}

	require.NoError(t, admitted.Send([]byte("still here")))
	got, err := served.Receive()
	require.NoError(t, err)
	assert.Equal(t, "still here", string(got))
}
