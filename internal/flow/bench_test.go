package flow

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// BenchmarkPingPong times a short message there and back over loopback, between two spinning owners.
func BenchmarkPingPong(b *testing.B) {
	address, taken := listen(b)
	sockets, err := Dial(b.Context(), address, wanted, 1)
	require.NoError(b, err)
	near, far := open(b, sockets, 0, 0), open(b, <-taken, 0, 0)
	pass := func(c *Conn, head []byte) {
		c.Send(head, nil)
		c.Flush()
	}
	await := func(c *Conn, m *Message) {
		for !c.Next(m) && c.Err() == nil {
			c.engine.Poll()
		}
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		var m Message
		for await(far, &m); far.Err() == nil; await(far, &m) {
			pass(far, m.Head)
		}
	}()
	var m Message
	head := make([]byte, 100)
	for b.Loop() {
		pass(near, head)
		await(near, &m)
	}
	near.Close()
	<-ended
}
