package transport

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport/internal/health"
)

// A Snapshot shows how far a rank's kernels have come with each peer, and what they wait for. Its parts
// are read one after another, so they need not agree while kernels move on.
type Snapshot struct {
	Rank int `json:"rank"`
	// Waits are those that have lasted 10 ms or more and were pending within the last half second, the
	// longest first. After a failure they stay as they were then.
	Waits []LongWait `json:"waits"`
	// Peers has the connected peers in ascending order, and then the second paths of [Config.QueueMapped].
	Peers []PeerCounters `json:"peers"`
}

// A LongWait is a device call that waits for a peer.
type LongWait struct {
	Peer int           `json:"peer"`
	What string        `json:"what"` // the call, and its channel, signal, barrier or flag
	Want uint64        `json:"want"`
	Seen uint64        `json:"seen"`
	Age  time.Duration `json:"age_ns"`
}

// PeerCounters are derived from the cursors that the protocols keep anyway. Puts and gets to a mapped peer
// keep none, and so do not show.
type PeerCounters struct {
	Peer     int                `json:"peer"`
	Type     topology.Transport `json:"transport"`
	Channels []ChannelCounters  `json:"channels,omitempty"` // those that have been used
	Signals  []SignalCounters   `json:"signals,omitempty"`  // those of the peer's that have been used
	Barriers uint64             `json:"barriers"`           // entered with this peer; 0 for the rank itself
	// Posted and Completed count the requests in the queues to a network peer that has been used. A proxy's queues
	// carry those to other peers too. Kernels poll for completions only when they need one.
	Posted    uint64 `json:"posted"`
	Completed uint64 `json:"completed"`
}

// ChannelCounters count a channel's messages, modulo 2^32. A small recv on a mapped channel is counted when it
// starts, and every other call when it ends. Bytes include headers and padding.
type ChannelCounters struct {
	Channel       int    `json:"channel"`
	Sent          uint32 `json:"sent"`
	Received      uint32 `json:"received"`
	SentBytes     uint32 `json:"sent_bytes"`
	ReceivedBytes uint32 `json:"received_bytes"`
}

// SignalCounters hold one of a peer's signals, and how much of it consuming waits have asked for.
type SignalCounters struct {
	Slot     int    `json:"slot"`
	Value    uint64 `json:"value"`
	Consumed uint64 `json:"consumed"`
}

// Inspect returns a snapshot of this rank. It waits for no kernel and no peer, and works from Exchange
// until Close releases the memory, after a failure too. The counters cost kernels nothing.
func (t *MultiPeerTransport) Inspect() (*Snapshot, error) { return t.inspector.snapshot(t.view.Load()) }

// An inspector reads a rank's counters from the memory of its pairs.
type inspector struct {
	job         *subtransport.Job
	health      *health.Monitor
	queueMapped bool

	mu      sync.RWMutex // held for reading during a snapshot
	stopped bool
}

// stop returns when no snapshot reads the memory any more, so that Close can release it.
func (in *inspector) stop() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.stopped = true
}

func (in *inspector) snapshot(v *view) (*Snapshot, error) {
	in.mu.RLock()
	defer in.mu.RUnlock()
	switch {
	case in.stopped:
		return nil, ErrClosed
	case !v.exchanged:
		return nil, ErrNotExchanged
	}
	s := &Snapshot{Rank: v.rank}
	for _, w := range in.health.LongWaits() {
		s.Waits = append(s.Waits, LongWait{Peer: w.Peer, What: w.Activity(), Want: w.Want, Seen: w.Seen, Age: w.Age})
	}
	err := in.countPeers(s, v.handle.Peers, v.connected, func(peer int) topology.Transport { return v.pair(peer).Transport })
	if err == nil && in.queueMapped {
		err = in.countPeers(s, v.handle.QueuedPeers, v.isMapped, v.links.Network)
	}
	if err != nil {
		return nil, fmt.Errorf("rank %d: cannot read its counters: %w", v.rank, err)
	}
	return s, nil
}

func (in *inspector) readDevice(dst []byte, src uint64) error {
	return in.job.Device.Read(dst, device.Ptr(src))
}

// countPeers adds the wanted entries of a peer table to s.
func (in *inspector) countPeers(s *Snapshot, table uint64, wanted func(int) bool, typeOf func(int) topology.Transport) error {
	peers := slices.DeleteFunc(progression(0, 1, in.job.Plane.Size()), func(peer int) bool { return !wanted(peer) })
	entries, err := layout.Span[layout.Peer]{Len: in.job.Plane.Size()}.Read(table, in.readDevice)
	if err != nil {
		return err
	}
	for _, peer := range peers {
		c, entry := PeerCounters{Peer: peer, Type: typeOf(peer)}, entries[peer]
		if entry.Inbox == 0 {
			continue
		}
		if err := errors.Join(in.countCalls(&c, entry), in.countRequests(&c, entry)); err != nil {
			return err
		}
		s.Peers = append(s.Peers, c)
	}
	return nil
}

func (in *inspector) countCalls(c *PeerCounters, entry layout.Peer) error {
	shape := in.job.Shape
	channels, channelsErr := shape.ChannelStates().Read(entry.State, in.readDevice)
	words, wordsErr := shape.SignalWords().Read(entry.Inbox, in.readDevice)
	signals, signalsErr := shape.SignalStates().Read(entry.State, in.readDevice)
	epochs, epochsErr := shape.BarrierEpochs().Read(entry.State, in.readDevice)
	for i, ch := range channels {
		if ch.Send.Lines|ch.Recv.Lines|ch.Send.Messages|ch.Recv.Messages != 0 {
			c.Channels = append(c.Channels, ChannelCounters{i, ch.Send.Messages, ch.Recv.Messages, ch.Send.Bytes(), ch.Recv.Bytes()})
		}
	}
	for slot, value := range words {
		if consumed := signals[slot].Consumed; value|consumed != 0 {
			c.Signals = append(c.Signals, SignalCounters{slot, value, consumed})
		}
	}
	for _, epoch := range epochs {
		c.Barriers += uint64(epoch)
	}
	return errors.Join(channelsErr, wordsErr, signalsErr, epochsErr)
}

func (in *inspector) countRequests(c *PeerCounters, entry layout.Peer) error {
	if !entry.Queued {
		return nil
	}
	remote, err := layout.Span[layout.Remote]{Offset: layout.RemoteOffset, Len: 1}.Read(entry.State, in.readDevice)
	if err != nil {
		return err
	}
	marks, err := layout.Span[layout.FlushMarks]{Len: int(remote[0].QueueCount)}.Read(remote[0].Marks, in.readDevice)
	oneSided := slices.ContainsFunc(marks, func(m layout.FlushMarks) bool { return m.Unflushed != 0 })
	if err != nil || !oneSided && len(c.Channels) == 0 && c.Barriers == 0 {
		return err
	}
	address, count := remote[0].Queues, uint64(remote[0].QueueCount)
	if remote[0].Binding != 0 {
		word, err := layout.Span[uint64]{Len: 1}.Read(remote[0].Binding, in.readDevice)
		if err != nil {
			return err
		}
		if word[0] > layout.BoundToProxy {
			address, count = word[0]-word[0]%layout.Align, word[0]%layout.Align
		}
	}
	queues, err := layout.Span[layout.QueueProgress]{Len: int(count)}.Read(address, in.readDevice)
	for _, q := range queues {
		c.Posted += q.Published
		c.Completed += q.Completed
	}
	return err
}

// String returns the snapshot as lines for people. Peers with nothing to count are left out.
func (s *Snapshot) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "rank %d has %d long wait(s)\n", s.Rank, len(s.Waits))
	for _, w := range s.Waits {
		fmt.Fprintf(&b, "  %v\n", health.KernelWait(w.Peer, w.What, w.Want, w.Seen, w.Age))
	}
	for _, p := range s.Peers {
		if len(p.Channels)+len(p.Signals) == 0 && p.Barriers+p.Posted == 0 {
			continue
		}
		fmt.Fprintf(&b, "rank %d with rank %d by %s: %d barrier(s)", s.Rank, p.Peer, p.Type, p.Barriers)
		if p.Posted > 0 {
			fmt.Fprintf(&b, ", %d request(s) of which %d are known to be complete", p.Posted, p.Completed)
		}
		b.WriteByte('\n')
		for _, c := range p.Channels {
			fmt.Fprintf(&b, "  channel %d: sent %d (%d bytes), received %d (%d bytes)\n", c.Channel, c.Sent, c.SentBytes, c.Received, c.ReceivedBytes)
		}
		for _, signal := range p.Signals {
			fmt.Fprintf(&b, "  signal %d: %d, consumed %d\n", signal.Slot, signal.Value, signal.Consumed)
		}
	}
	return b.String()
}
