package rendezvous

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/wire"
)

const (
	// linger is how long a root whose meeting has failed stays to tell the ranks that have not arrived yet.
	linger = 2 * time.Second
	// closeLimit, and closePerRank for each rank, bound the delivery of a failure, and the wait for members to hang up.
	closeLimit, closePerRank = time.Second, 10 * time.Millisecond
	// spareDescriptors is what the root needs beside one descriptor for each rank.
	spareDescriptors = 64
)

// Host runs a meeting as rank 0. The listener stays open, and can serve another meeting.
func Host(ctx context.Context, r Rank, l *net.TCPListener, secret Secret) (Result, error) {
	m := &meeting{
		Rank: r, secret: secret,
		byRank: make([]*member, r.Size), events: make(chan event), over: make(chan struct{}),
		refusals: make(chan refusal), refused: map[int]refusal{}, collected: make(chan struct{}),
	}
	m.listener = wire.NewAnsweringListener(l, m.answer, secret.Key)
	socket, own, last, err := m.run(ctx)
	defer m.shutDown(err == nil)
	if err != nil {
		return Result{}, err
	}
	// No rank may finish, and come to a next meeting at this listener, while this one still admits.
	stop := m.serveReturns()
	defer stop()
	return r.connect(ctx, socket, own, last, func() {
		stop()
		for _, mem := range m.members {
			mem.conn.Drop() // it has its last message
		}
	})
}

// A meeting is the root's state. One goroutine owns it.
type meeting struct {
	Rank
	secret             Secret
	listener           *wire.Listener
	members            []*member // all that were admitted, in order of arrival
	byRank             []*member // nil for a rank that has not come, and for the root
	ready              int       // registered members whose endpoints are known
	events             chan event
	over               chan struct{}
	sending, receiving sync.WaitGroup
	watching           sync.WaitGroup

	refusals  chan refusal
	refused   map[int]refusal // by the rank that was claimed
	collected chan struct{}   // closed when nobody reads refusals any more

	otherVersion string // describes the first caller with another handshake, or is empty
}

// A member is the root's record of an authenticated visit.
type member struct {
	hello
	conn         *wire.Conn       // its latest
	outbox       chan rootMessage // holds the latest message if conn has not been sent it yet
	latest       *rootMessage
	endpoint     *wire.Endpoint
	away         bool   // conn has ended, and the member may come back
	stopWatching func() // see watch
}

// An event is a member's message, the end of one of its connections, or its death.
type event struct {
	from *member
	conn *wire.Conn
	memberMessage
	err  error
	dead bool
}

func (m *meeting) run(ctx context.Context) (l *net.TCPListener, own wire.Endpoint, last rootMessage, err error) {
	f := m.ownFailure()
	if f == nil {
		f = m.collect(ctx)
	}
	close(m.collected)
	if f == nil {
		var used []netip.Addr
		for _, mem := range m.members {
			used = append(used, mem.conn.LocalAddr())
		}
		if l, own, err = m.listen(ctx, used); err == nil {
			return l, own, m.sendAddresses(own), nil
		}
		f = failf("%v: %v", m.hello(), err)
	}
	m.announce(ctx, f)
	return nil, own, last, f
}

func (m *meeting) ownFailure() *failure {
	var limit unix.Rlimit
	if need := uint64(m.Size + spareDescriptors); unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Cur < need {
		return failf("%v: may open %d files, and needs %d to meet %d ranks; raise ulimit -n", m.hello(), limit.Cur, need, m.Size)
	}
	if m.Err != nil {
		return failf("%v: %v", m.hello(), m.Err)
	}
	return nil
}

// collect waits until all ranks are ready.
func (m *meeting) collect(ctx context.Context) *failure {
	// Telling who is missing costs a frame for each rank, so a large job does it less often.
	ticker := time.NewTicker(100*time.Millisecond + time.Duration(m.Size)*time.Millisecond/2)
	defer ticker.Stop()
	reminders := time.NewTicker(reminderPeriod)
	defer reminders.Stop()
	defer m.watching.Wait()
	watching, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	var graceOver <-chan time.Time
	for told := ""; m.ready < m.Size-1; {
		var f *failure
		select {
		case a := <-m.listener.Arrivals():
			if mem, isNew := m.admit(a); isNew {
				f = m.register(mem)
			}
		case e := <-m.events:
			f = m.handle(watching, e)
		case r := <-m.refusals:
			m.noteRefusal(ctx, r)
		case from := <-m.listener.OtherVersions():
			m.noteOtherVersion(ctx, from)
		case <-graceOver:
			if graceOver = nil; m.onlyRefusedAreMissing() {
				return &failure{Text: m.whyRefused()}
			}
		case <-ticker.C:
			if graceOver == nil && m.onlyRefusedAreMissing() {
				graceOver = time.After(refusalGrace)
			}
			if missing := m.missing(); missing != told {
				told = missing
				m.noteMissing(missing)
				m.broadcast(rootMessage{Missing: missing})
			}
		case <-reminders.C:
			m.Log.WarnContext(ctx, "still waiting for ranks to start", "rank", 0, "missing", m.missing())
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				return m.late()
			}
			return failf("%v: gave up while waiting for %s: %v", m.hello(), m.missing(), context.Cause(ctx))
		}
		if f != nil {
			return f
		}
	}
	return nil
}

func readHello(a wire.Arrival) (h hello) {
	_ = json.Unmarshal(a.Hello, &h) // what cannot be read stays zero, which register refuses
	return h
}

// admit returns the member that has made a connection.
func (m *meeting) admit(a wire.Arrival) (mem *member, isNew bool) {
	h := readHello(a)
	if mem = m.returned(h); mem != nil {
		m.readmit(mem, h, a.Conn)
		return mem, false
	}
	mem = &member{hello: h, stopWatching: func() {}}
	m.members = append(m.members, mem)
	m.serve(mem, a.Conn)
	return mem, true
}

// serve starts to write and read a member's connection.
func (m *meeting) serve(mem *member, conn *wire.Conn) {
	outbox := make(chan rootMessage, 1)
	mem.conn, mem.outbox, mem.away = conn, outbox, false
	m.sending.Go(func() {
		_ = conn.SendJSON(rootMessage{}) // the welcome; the reader notices a broken connection
		for msg := range outbox {
			_ = conn.SendJSON(msg)
		}
	})
	m.receiving.Go(func() {
		for e := (event{}); e.err == nil; {
			e = event{from: mem, conn: conn}
			e.err = conn.ReceiveJSON(&e.memberMessage)
			select {
			case m.events <- e:
			case <-m.over:
			}
		}
		conn.Close()
	})
}

// register checks a member against the root and the earlier members, and enters it under its rank.
func (m *meeting) register(mem *member) *failure {
	first := m.hello()
	switch {
	case mem.Version != first.Version:
		return failf("%v speaks protocol version %d and %v version %d; run one version of multipeer on all ranks", mem, mem.Version, first, first.Version)
	case mem.Size != m.Size || mem.Rank < 0 || mem.Rank >= m.Size:
		return failf("%v was started with size %d and %v with size %d", mem, mem.Size, first, m.Size)
	case mem.Rank != 0 && m.byRank[mem.Rank] == nil:
		m.byRank[mem.Rank] = mem
		return nil
	case mem.Rank != 0:
		first = m.byRank[mem.Rank].hello
	}
	return failf("two processes claim rank %d: pid %d on %s and pid %d on %s", mem.Rank, first.PID, first.Host, mem.PID, mem.Host)
}

func (m *meeting) handle(ctx context.Context, e event) *failure {
	switch {
	case e.conn != e.from.conn: // the member has come back since
	case e.dead:
		e.from.away = false
		return failf("%v: lost while the ranks waited for %s; it died or gave up", e.from, m.missing())
	case e.err != nil:
		e.from.away = true
		m.watch(ctx, e.from)
	case e.GivingUp:
		return m.late()
	case e.Endpoint == nil:
		return failf("%v: %s", e.from, e.Error)
	case e.from.endpoint == nil:
		e.from.endpoint = e.Endpoint
		m.ready++
	}
	return nil
}

func (m *meeting) missing() string {
	var ranks []int
	for rank, mem := range m.byRank {
		if rank > 0 && (mem == nil || mem.endpoint == nil) {
			ranks = append(ranks, rank)
		}
	}
	return errmsg.Ranks(ranks)
}

func (m *meeting) late() *failure {
	f := lateFailure(m.missing())
	if why := m.whyRefused(); why != "" {
		f.Text += "; " + why
	} else if m.otherVersion != "" {
		f.Text += "; " + m.otherVersion
	} else if n := m.listener.Refused(); n > 0 {
		f.Text += fmt.Sprintf("; rank 0 refused %d connection(s) with another secret, so compare MULTIPEER_TOKEN", n)
	}
	return f
}

func lateFailure(missing string) *failure {
	return &failure{Late: true, Text: missing + " did not arrive by the deadline (MULTIPEER_TIMEOUT); check that every rank starts and can reach rank 0"}
}

// send replaces any message that the member has not been sent yet, so a slow member delays nobody.
func (mem *member) send(msg rootMessage) {
	select {
	case <-mem.outbox:
	default:
	}
	mem.outbox <- msg
	mem.latest = &msg
}

func (m *meeting) broadcast(msg rootMessage) {
	for _, mem := range m.members {
		mem.send(msg)
	}
}

// sendAddresses gives every member its last message, and returns the root's own.
func (m *meeting) sendAddresses(own wire.Endpoint) rootMessage {
	secret := wire.NewSecret()
	m.byRank[0] = &member{hello: m.hello(), endpoint: &own, outbox: make(chan rootMessage, 1)}
	ranksOn := map[string]int{}
	for rank, mem := range m.byRank {
		msg := rootMessage{Secret: secret[:], Peers: map[int]wire.Endpoint{}, LocalRank: ranksOn[mem.Machine]}
		ranksOn[mem.Machine]++
		for _, peer := range control.Dialed(rank, m.Size) {
			msg.Peers[peer] = *m.byRank[peer].endpoint
		}
		mem.send(msg)
	}
	return <-m.byRank[0].outbox
}

// announce sends the failure to the members, and to those that come soon enough.
func (m *meeting) announce(ctx context.Context, f *failure) {
	m.broadcast(rootMessage{Failure: f})
	if f.Late {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, linger)
	defer cancel()
	told, size := map[int]bool{0: true}, m.Size
	note := func(mem *member) { told[mem.Rank], size = true, max(size, mem.Size) }
	for _, mem := range m.members {
		if !mem.away {
			note(mem)
		}
	}
	for rank, r := range m.refused {
		if r.difference == otherFile {
			told[rank] = true // it has left with an error of its own
		}
	}
	for len(told) < size {
		select {
		case a := <-m.listener.Arrivals():
			mem, _ := m.admit(a)
			mem.send(rootMessage{Failure: f})
			note(mem)
		case <-ctx.Done():
			return
		}
	}
}

// shutDown waits for the members to close their connections, which each does after its last message. If they have
// met, the job needs those messages, so a root that gets little of the CPU has the whole timeout to send them.
func (m *meeting) shutDown(met bool) {
	m.listener.Close()
	close(m.over)
	await := func(work *sync.WaitGroup, limit time.Duration) {
		deadline := time.Now().Add(limit)
		for _, mem := range m.members {
			mem.conn.SetDeadline(deadline)
		}
		work.Wait()
	}
	for _, mem := range m.members {
		close(mem.outbox)
	}
	limit := closeLimit + time.Duration(m.Size)*closePerRank
	if met {
		await(&m.sending, max(limit, m.Timeout))
	}
	await(&m.receiving, limit)
	m.sending.Wait()
}
