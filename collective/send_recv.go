package collective

import (
	"cmp"
	"context"
	"slices"
	"structs"
	"sync"
	"sync/atomic"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/devicehandle"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/transport"
)

// group mirrors Group in send_recv.cuh.
type group struct {
	_                           structs.HostLayout
	Channels                    devicehandle.Handle
	Progress                    device.Ptr
	Flows, Width                uint32
	ShortestPiece, LongestPiece uint32
	List                        list
}

const (
	progressBytes = 40

	// A pair has up to so many channels for messages. They get fewer and smaller where the inboxes of a rank's mapped members
	// would exceed the budget.
	maxMailChannels, maxMailStaging  = 8, 256 << 10
	wideMailBudget, narrowMailBudget = 32 << 20, 2 << 20
	shortestPiece                    = 32 << 10

	// A group may have so many messages, and two more for each member.
	spareMessages = 4096
)

// mail is what a communicator has for messages and lists.
type mail struct {
	members  int
	channels int
	arg      group // all that the calls share
	list     device.Ptr
	lists    atomic.Uint32 // how many have been uploaded

	// uploading keeps the launches of a call together. Calls of SendRecv may come from any goroutines, as they need no order with
	// the other members' collectives.
	uploading sync.Mutex
}

func mailShape(all offer) layout.Shape {
	budget := wideMailBudget
	if all.Narrow {
		budget = narrowMailBudget
	}
	shape := layout.Shape{Channels: min(maxMailChannels, all.Lanes), StagingBytes: maxMailStaging}
	for all.Mapped*shape.InboxBytes() > budget && shape.StagingBytes > layout.MinStagingBytes {
		if shape.Channels > 1 && shape.StagingBytes < maxMailStaging {
			shape.Channels /= 2
		} else {
			shape.StagingBytes /= 2
		}
	}
	return shape
}

// open is collective.
func (m *mail) open(ctx context.Context, space *transport.Space, all offer) (err error) {
	shape := mailShape(all)
	m.members, m.channels = space.Team().Size(), shape.Channels
	// Two pieces then fit a ring, even if the receiver holds back credit.
	longest := shape.StagingBytes * 3 / 8
	m.arg = group{ShortestPiece: uint32(min(shortestPiece, longest)), LongestPiece: uint32(longest)}
	m.arg.Channels, err = space.AddChannels(ctx, transport.ChannelOptions{Channels: shape.Channels, StagingBytes: shape.StagingBytes})
	return err
}

func (m *mail) maxMessages() int { return spareMessages + 2*m.members }

// bytes returns how much memory place needs.
func (m *mail) bytes() int {
	return m.maxMessages()*messageBytes + 2*m.members*m.channels*progressBytes
}

func (m *mail) place(memory device.Ptr) {
	m.list, m.arg.Progress = memory, memory.Add(m.maxMessages()*messageBytes)
}

// A Message is one that is sent to a member, or received from it.
type Message struct {
	Peer   int
	Buffer device.Ptr // anywhere on the device
	Bytes  int
}

// SendRecv queues a group of sends and receives, which progress together: no order among them can deadlock. It ends when
// all have been received here, and the buffers of the sends may be reused. Only the members that it names take part.
//
// The messages from one member to another are matched in the order of the lists and then of the calls, and a send and its
// receive must have the same size, or the transport fails. A member may send to itself. Groups run in the order in which they
// were queued only where they share a peer and a direction, and in no order with the collectives.
func (c *Communicator) SendRecv(s *device.Stream, sends, receives []Message) error {
	return c.explain("sends and receives", c.sendRecv(s, sends, receives))
}

func (c *Communicator) sendRecv(s *device.Stream, sends, receives []Message) error {
	messages, uses, err := c.checkMessages(sends, receives)
	if err != nil || len(messages) == 0 {
		return cmp.Or(err, c.checkQueueing(s))
	}
	slices.SortStableFunc(messages, func(a, b message) int { return cmp.Compare(a.Flow, b.Flow) })
	work, things := c.mail.arg, []int(nil)
	for i, m := range messages {
		if i == 0 || m.Flow != messages[i-1].Flow {
			messages[len(things)].FlowStart, things = uint32(i), append(things, flowTurns+int(m.Flow))
		}
		work.Width = max(work.Width, uint32(min(max(ceil(m.Bytes, int(work.ShortestPiece)), 1), c.mail.channels)))
	}
	work.Flows = uint32(len(things))
	launches := c.listOf(&work.List, messages)
	if len(launches) > 0 {
		things = things[:0]
		for thing := listTurn; thing < flowTurns+2*c.team.Size(); thing++ {
			things = append(things, thing)
		}
	}
	blocks := min(int(work.Flows*work.Width), c.Lanes())
	c.notePlan(inPairs, blocks)
	return c.startAll(s, append(launches, launch{kernel: c.kernels.sendRecv, blocks: blocks, args: []any{argOf(&work)}, uses: uses, things: things}))
}

// checkMessages also returns the lifetimes of the windows that hold them.
func (c *Communicator) checkMessages(sends, receives []Message) (messages []message, uses []*device.Lifetime, _ error) {
	if count := len(sends) + len(receives); count > c.mail.maxMessages() {
		return nil, nil, errmsg.BadArgumentf("there are %d, and a group of this team can have %d", count, c.mail.maxMessages())
	}
	for i, m := range slices.Concat(sends, receives) {
		role, flow := "send's buffer", flowTo(m.Peer)
		if i >= len(sends) {
			role, flow = "receive's buffer", flowFrom(m.Peer)
		}
		if m.Peer < 0 || m.Peer >= c.team.Size() {
			return nil, nil, errmsg.BadArgumentf("a peer is %d, and the team has ranks 0 to %d", m.Peer, c.team.Size()-1)
		}
		if err := one(At(m.Buffer)).check(role, m.Bytes, 1); err != nil {
			return nil, nil, err
		}
		life := c.team.Transport().LifetimeAt(m.Buffer)
		entry := message{Buffer: m.Buffer, Bytes: m.Bytes, Flow: flow}
		entry.LifetimeWord, entry.LifetimeSerial = core.Of(life).Word()
		messages, uses = append(messages, entry), append(uses, life)
	}
	if c.mayOverlap {
		return messages, uses, nil
	}
	return messages, uses, checkDisjoint(messages)
}
