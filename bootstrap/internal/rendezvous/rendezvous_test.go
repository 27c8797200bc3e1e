package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/multipeer/multipeer/internal/wire"
)

func TestMain(m *testing.M) {
	refusalGrace = time.Second
	goleak.VerifyTestMain(m)
}

// A job is one listener and the ranks that a test sends to it.
type job struct {
	t        *testing.T
	listener *net.TCPListener
	root     Root
}

func newJob(t *testing.T) *job {
	l, err := wire.ListenAt(t.Context(), "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return &job{t, l, Root{Addrs: []string{l.Addr().String()}, Secret: Secret{Key: []byte("secret"), Token: true}}}
}

func rank(r, size int) Rank {
	return Rank{Rank: r, Size: size, Timeout: time.Minute, Log: slog.New(slog.DiscardHandler), OneHost: true}
}

func (j *job) start(f func() (Result, error)) <-chan error {
	outcome := make(chan error, 1)
	go func() {
		met, err := f()
		if err == nil {
			met.Mesh.Close()
		}
		outcome <- err
	}()
	return outcome
}

func (j *job) host(ctx context.Context, r Rank) <-chan error {
	return j.start(func() (Result, error) { return Host(ctx, r, j.listener, j.root.Secret) })
}

func (j *job) join(ctx context.Context, r Rank) <-chan error {
	return j.start(func() (Result, error) { return Join(ctx, r, At(j.root)) })
}

// sendHello comes to the meeting with the given hello, and does nothing more.
func (j *job) sendHello(h hello) *wire.Conn {
	conn, err := wire.Dial(j.t.Context(), j.root.Addrs, j.root.Secret.Key, h, &rootMessage{})
	require.NoError(j.t, err)
	j.t.Cleanup(conn.Close)
	return conn
}

func allSay(t *testing.T, want string, outcomes ...<-chan error) {
	t.Helper()
	for i, outcome := range outcomes {
		if err := <-outcome; want == "" {
			assert.NoError(t, err, "process %d", i)
		} else if assert.Error(t, err, "process %d", i) {
			assert.Regexp(t, want, err.Error(), "process %d", i)
		}
	}
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// A logWatcher lets a test wait until a rank has been told who is missing.
type logWatcher struct {
	missing string
	once    sync.Once
	heard   chan struct{}
}

func watchLog(r *Rank, missing string) <-chan struct{} {
	l := &logWatcher{missing: `missing="` + missing + `"`, heard: make(chan struct{})}
	r.Log = slog.New(slog.NewTextHandler(l, nil))
	return l.heard
}

func (l *logWatcher) Write(line []byte) (int, error) {
	if strings.Contains(string(line), l.missing) {
		l.once.Do(func() { close(l.heard) })
	}
	return len(line), nil
}

func TestOneListenerServesMeetingAfterMeeting(t *testing.T) {
	j, ctx := newJob(t), t.Context()
	repeat := func(meet func() <-chan error) <-chan error {
		outcome := make(chan error, 1)
		go func() {
			var err error
			for i := 0; i < 20 && err == nil; i++ {
				err = <-meet()
			}
			outcome <- err
		}()
		return outcome
	}
	allSay(t, "",
		repeat(func() <-chan error { return j.join(ctx, rank(2, 3)) }),
		repeat(func() <-chan error { return j.join(ctx, rank(1, 3)) }),
		repeat(func() <-chan error { return j.host(ctx, rank(0, 3)) }))
}

func TestRankThatNeverStartsIsNamedWhicheverRankTimesOutFirst(t *testing.T) {
	for first := range 2 {
		j := newJob(t)
		ctx := []context.Context{t.Context(), t.Context()}
		ctx[first] = within(t, 500*time.Millisecond)
		root := j.host(ctx[0], rank(0, 5))
		allSay(t, "^rank 2 and rank 4 did not arrive", j.join(ctx[1], rank(1, 5)), j.join(t.Context(), rank(3, 5)))
		assert.ErrorIs(t, <-root, context.DeadlineExceeded)
	}
}

func TestRootThatNeverStartsIsNamed(t *testing.T) {
	j := newJob(t)
	allSay(t, "^rank 0 could not be reached", j.join(within(t, 50*time.Millisecond), rank(1, 2)))
}

func TestRootSaysWhoIsMissingAndMayCancel(t *testing.T) {
	j := newJob(t)
	ctx, cancel := context.WithCancel(t.Context())
	first := rank(1, 4)
	heard := watchLog(&first, "rank 3")
	outcomes := []<-chan error{j.host(ctx, rank(0, 4)), j.join(t.Context(), first), j.join(t.Context(), rank(2, 4))}
	<-heard
	cancel()
	allSay(t, "^rank 0 .*gave up while waiting for rank 3", outcomes...)
}

func TestRootThatDiesOrFreezes(t *testing.T) {
	for want, dies := range map[string]bool{
		"^rank 0: lost, while the ranks waited for rank 2":              true,
		"^rank 0: stopped answering, while the ranks waited for rank 2": false,
	} {
		j := newJob(t)
		listener := wire.NewListener(j.listener, j.root.Secret.Key)
		member := j.join(within(t, 500*time.Millisecond), rank(1, 3))
		conn := (<-listener.Arrivals()).Conn
		require.NoError(t, errors.Join(conn.SendJSON(rootMessage{}), conn.ReceiveJSON(&memberMessage{}), conn.SendJSON(rootMessage{Missing: "rank 2"})))
		if dies {
			require.NoError(t, j.listener.Close())
			conn.Close()
		}
		allSay(t, want, member)
		conn.Close()
		listener.Close()
	}
}

func TestRankThatDiesWhileOthersWait(t *testing.T) {
	j, ctx := newJob(t), t.Context()
	root := j.host(ctx, rank(0, 4))
	socket, endpoint, err := wire.Listen(ctx, []netip.Addr{wire.Loopback})
	require.NoError(t, err)
	conn := j.sendHello(rank(2, 4).hello())
	require.NoError(t, conn.SendJSON(memberMessage{Endpoint: &endpoint}))
	conn.Close()
	probe, err := socket.Accept()
	require.NoError(t, err)
	require.NoError(t, errors.Join(probe.Close(), socket.Close()))
	allSay(t, "^rank 2 .*lost", root, j.join(ctx, rank(1, 4)))
}

func TestOtherCallersDoNotDisturbTheMeeting(t *testing.T) {
	j := newJob(t)
	ctx := within(t, 20*time.Second) // less than the listener's limit for a handshake
	root := j.host(ctx, rank(0, 2))
	for _, says := range []string{"", "multi", "GET /healthz HTTP/1.1\r\nHost: node\r\nAccept: */*\r\n\r\n"} {
		for i := range 20 {
			conn, err := net.Dial("tcp", j.root.Addrs[0])
			require.NoError(t, err)
			t.Cleanup(func() { conn.Close() })
			_, err = conn.Write([]byte(says))
			require.NoError(t, err)
			if i%2 == 0 {
				conn.Close()
			}
		}
	}
	_, err := Join(ctx, rank(1, 2), At(Root{Addrs: j.root.Addrs, Secret: Secret{Key: []byte("another job's"), Token: true}}))
	require.ErrorContains(t, err, "MULTIPEER_TOKEN")
	allSay(t, "", root, j.join(ctx, rank(1, 2)))
}

func TestDeadlineMentionsRefusedSecrets(t *testing.T) {
	j := newJob(t)
	root := j.host(within(t, 500*time.Millisecond), rank(0, 2))
	_, err := Join(t.Context(), rank(1, 2), At(Root{Addrs: j.root.Addrs, Secret: Secret{Key: []byte("typo"), Token: true}}))
	require.ErrorIs(t, err, wire.ErrRefused)
	allSay(t, "^rank 1 did not arrive.*MULTIPEER_TOKEN", root)
}

func TestTwoProcessesClaimOneRank(t *testing.T) {
	j, ctx := newJob(t), t.Context()
	root := j.host(ctx, rank(0, 3))
	const want = "^two processes claim rank 1: pid"
	allSay(t, want, j.join(ctx, rank(1, 3)), j.join(ctx, rank(1, 3)))
	allSay(t, want, j.join(ctx, rank(2, 3)), root) // a rank that comes after the failure hears of it too
}

func TestRanksDifferInSize(t *testing.T) {
	j, ctx := newJob(t), t.Context()
	allSay(t, "^rank 1 .* size 3 and rank 0 .* size 2",
		j.host(within(t, 500*time.Millisecond), rank(0, 2)), j.join(ctx, rank(1, 3)))
}

func TestRanksDifferInVersion(t *testing.T) {
	j, ctx := newJob(t), t.Context()
	root := j.host(ctx, rank(0, 3))
	newer := rank(2, 3).hello()
	newer.Version++
	conn := j.sendHello(newer)
	var last rootMessage
	for last.Failure == nil {
		require.NoError(t, conn.ReceiveJSON(&last))
	}
	conn.Close()
	want := fmt.Sprintf("^rank 2 .* version %d and rank 0 .* version %d", newer.Version, wire.Version)
	assert.Regexp(t, want, last.Failure.Text)
	allSay(t, want, root, j.join(ctx, rank(1, 3)))
}

func TestARankWithAnotherHandshake(t *testing.T) {
	const opening = "multipeer\r\n\x00twenty bytes of luck"
	j, ctx := newJob(t), t.Context()
	member := j.join(ctx, rank(1, 2))
	conn, err := j.listener.Accept()
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, opening)
	require.NoError(t, err)
	allSay(t, "^rank 1 .* cannot join rank 0 at .*another version of multipeer", member)

	log, logged := io.Pipe()
	defer log.Close()
	r := rank(0, 2)
	r.Log = slog.New(slog.NewTextHandler(logged, nil))
	root := j.host(ctx, r)
	conn, err = net.Dial("tcp", j.root.Addrs[0])
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, opening)
	require.NoError(t, err)
	warning := make([]byte, 1024)
	_, err = log.Read(warning)
	require.NoError(t, err)
	assert.Contains(t, string(warning), "another version of multipeer")
	allSay(t, "", root, j.join(ctx, rank(1, 2)))
}

func TestOneRanksErrorFailsAll(t *testing.T) {
	for failing, want := range []string{"^rank 0 .*no interface", "^rank 1 .*no interface"} {
		j, ctx := newJob(t), t.Context()
		ranks := []Rank{rank(0, 3), rank(1, 3), rank(2, 3)}
		ranks[failing].Err = errors.New("no interface")
		allSay(t, want, j.host(ctx, ranks[0]), j.join(ctx, ranks[1]), j.join(ctx, ranks[2]))
	}
}
