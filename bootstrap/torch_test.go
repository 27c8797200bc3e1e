package bootstrap

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/internal/testkit/jobtest"
	"github.com/multipeer/multipeer/internal/wire"
)

// A modelStore serves the part of TCPStore's protocol that multipeer uses. To run the real one, use
// go test -tags torchrun ./tests.
type modelStore struct {
	port    int
	mu      sync.Mutex
	changed *sync.Cond
	values  map[string]string
	closed  bool
}

func startModelStore(t *testing.T, values map[string]string) *modelStore {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s := &modelStore{port: l.Addr().(*net.TCPAddr).Port, values: values}
	s.changed = sync.NewCond(&s.mu)
	var serving sync.WaitGroup
	serving.Go(func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			serving.Go(func() { s.serve(conn) })
		}
	})
	t.Cleanup(func() {
		l.Close()
		s.locked(func() { s.closed = true })
		serving.Wait()
	})
	return s
}

func (s *modelStore) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
	s.changed.Broadcast()
}

func (s *modelStore) serve(conn net.Conn) {
	defer conn.Close()
	ok := true
	read := func(n uint64) []byte {
		b := make([]byte, n)
		_, err := io.ReadFull(conn, b)
		ok = ok && err == nil
		return b
	}
	number := func() uint64 { return binary.LittleEndian.Uint64(read(8)) }
	text := func() string { return string(read(number())) }
	if string(read(5)) != "\x00\xce\xf7\x85\x3c" {
		_, _ = io.Copy(io.Discard, conn) // the real one neither answers another protocol nor closes
		return
	}
	for ok {
		var answer []byte
		switch query := read(1)[0]; query {
		case 1: // SET
			key, value := text(), text()
			s.locked(func() { s.values[key] = value })
		case 3: // GET
			key := text()
			s.locked(func() {
				answer = append(binary.LittleEndian.AppendUint64(nil, uint64(len(s.values[key]))), s.values[key]...)
			})
		case 5, 6: // CHECK, WAIT
			ok = number() == 1
			key := text()
			s.locked(func() { answer = s.await(key, query == 6) })
		default:
			return
		}
		_, _ = conn.Write(answer)
	}
}

func (s *modelStore) await(key string, wait bool) []byte {
	for {
		if _, ok := s.values[key]; ok {
			return []byte{0}
		} else if !wait || s.closed {
			return []byte{1}
		}
		s.changed.Wait()
	}
}

func plainVariables(port int) string {
	return fmt.Sprintf("RANK=# WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=%d ", port)
}

func torchrunVariables(port int) string {
	return plainVariables(port) + "LOCAL_RANK=1# TORCHELASTIC_RUN_ID=run TORCHELASTIC_USE_AGENT_STORE=True "
}

func TestTorchrunInsideOtherLaunchers(t *testing.T) {
	store := startModelStore(t, map[string]string{})
	ranks := rankProcesses(t, 3, torchrunVariables(store.port)+srunVariables+openMPIVariables)
	requireLocalRanks(t, "[10 11 12]", ranks)
	assert.Empty(t, ranks[0].stderr.String(), "the store carries a secret")
	store.locked(func() { assert.Equal(t, map[string]string{"/multipeer/run/id": ""}, store.values) })
}

func TestRestartGetsPastAStaleID(t *testing.T) {
	// The last rank 0 was killed in its meeting, and the new one starts after the others have come.
	dead, endpoint, err := wire.Listen(t.Context(), []netip.Addr{wire.Loopback})
	require.NoError(t, err)
	defer dead.Close()
	store := startModelStore(t, map[string]string{"/multipeer/run/id": newUniqueID(endpoint).text()})
	ranks := rankProcesses(t, 3, torchrunVariables(store.port)+"TORCHELASTIC_RESTART_COUNT=#")
	tried := make(chan struct{})
	go func() {
		for first := true; ; first = false {
			conn, err := dead.Accept()
			if err != nil {
				return
			}
			conn.Close()
			if first {
				close(tried)
			}
		}
	}()
	for i, err := range jobtest.Each(ranks, func(p *process) error {
		if p == ranks[0] {
			<-tried
		}
		return p.Run()
	}) {
		assert.NoError(t, err, "%s", &ranks[i].stderr)
	}
}

func TestTorchrunNamesAMissingRankZero(t *testing.T) {
	store := startModelStore(t, map[string]string{})
	requireAllFail(t, "rank 0's address did not reach", rankProcesses(t, 3, torchrunVariables(store.port)+"MULTIPEER_TIMEOUT=300ms")[1:])
}

func TestPlainVariablesMeetAtMasterPort(t *testing.T) {
	requireLocalRanks(t, "[0 1 2]", rankProcesses(t, 3, plainVariables(reservePort(t))))
}

func TestPlainVariablesUseAStoreThatHoldsThePort(t *testing.T) {
	store := startModelStore(t, map[string]string{})
	requireLocalRanks(t, "[0 1 2]", rankProcesses(t, 3, plainVariables(store.port)))
}

func TestOnlyTheFirstPodIsToldLocalhost(t *testing.T) {
	// A listener at 127.0.0.1 does not answer at the first address. The second leads there, but is not a loopback address.
	for name, port := range map[string]int{"127.0.0.2": reservePort(t), "0.0.0.0": startModelStore(t, map[string]string{}).port} {
		ranks := rankProcesses(t, 3, plainVariables(port)+"MASTER_ADDR="+name)
		ranks[0].Env = append(ranks[0].Env, "MASTER_ADDR=localhost")
		requireLocalRanks(t, "[0 1 2]", ranks)
	}
}
