package links

import (
	"errors"
	"fmt"
	"slices"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
	"github.com/multipeer/multipeer/topology"
)

// Tables are the addresses of the peer tables that kernels read: see [layout.Handle]. Only this file writes
// to them. Queued is 0 if the rank can have no link. Atomic is 0, on all ranks, if every pair of the job has
// native atomics.
type Tables struct{ Peers, Queued, Atomic device.Ptr }

// AllocTables puts the peer tables on the device, with the connectors' peers connected. Exchange adds the
// links. The call comes before it, and all ranks pass the same queuesAtomics.
func (s *Set) AllocTables(connectors []subtransport.Connector, queuesAtomics bool) (_ Tables, err error) {
	defer s.Time("allocate the peer tables")()
	plan := s.Plan()
	s.mapped = make([]layout.Peer, plan.Size())
	for peer := range s.mapped {
		pair := plan.Pair(s.Rank, peer)
		s.mapped[peer] = layout.Peer{Type: subtransport.PeerType(pair.Transport), NVLRank: int32(s.nvlRank(peer)), NativeAtomics: pair.Atomics}
	}
	for _, c := range connectors {
		c.Fill(s.mapped)
	}
	peers := layout.Bytes(s.mapped...)
	var queued, atomic []byte
	if s.canLink() {
		queued = layout.Bytes(slices.Repeat([]layout.Peer{{NVLRank: -1}}, plan.Size())...)
	}
	if queuesAtomics {
		atomic = make([]byte, len(peers))
	}
	image := slices.Concat(peers, queued, atomic)
	if s.tableMemory, err = s.Device.Alloc(len(image)); err == nil {
		err = s.tableMemory.Write(0, image)
	}
	if err != nil {
		return Tables{}, fmt.Errorf("cannot put the peer table on its device: %w", err)
	}
	s.tables.Peers = s.tableMemory.Ptr()
	if queued != nil {
		s.tables.Queued = s.tables.Peers.Add(len(peers))
	}
	if atomic != nil {
		s.tables.Atomic = s.tables.Peers.Add(len(peers) + len(queued))
	}
	return s.tables, nil
}

// FreeTables releases the peer tables and the locks for atomics, if there are any. It comes after Close.
func (s *Set) FreeTables() (err error) {
	for _, memory := range []*device.Buffer{s.tableMemory, s.lockMemory} {
		if memory != nil {
			err = errors.Join(err, memory.Free())
		}
	}
	return err
}

// MarkDeparted tells the kernels of mapped peers that this rank is gone: see multipeer/detail/departure.cuh.
func (s *Set) MarkDeparted() (err error) {
	for _, peer := range s.nvlRanks {
		if peer != s.Rank {
			err = errors.Join(err, s.Device.Write(device.Ptr(s.mapped[peer].Outbox).Add(layout.DepartedOffset), []byte{1}))
		}
	}
	return err
}

// writeTables adds the links to the tables, which no kernel can read yet.
func (s *Set) writeTables() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	peers, queued := slices.Clone(s.mapped), slices.Repeat([]layout.Peer{{NVLRank: -1}}, len(s.mapped))
	for peer, l := range s.links {
		queued[peer] = l.entry()
		if queued[peer].NVLRank = int32(s.nvlRank(peer)); queued[peer].NVLRank < 0 {
			peers[peer] = queued[peer] // a mapped peer keeps its mapping as its first path
		}
	}
	if s.tables.Queued != 0 {
		peers = append(peers, queued...)
	}
	for peer := 0; s.tables.Atomic != 0 && peer < len(s.mapped); peer++ {
		peers = append(peers, s.atomicEntry(peer))
	}
	return s.tableMemory.Write(0, layout.Bytes(peers...))
}

// atomicEntry returns a peer's entry in the handle's AtomicPeers. The caller holds mu.
func (s *Set) atomicEntry(peer int) (entry layout.Peer) {
	if l, ok := s.atomicLink(peer); ok {
		entry = l.entry()
	} else if s.Executor(peer).Kind != topology.ExecutorGPUs && s.nvlRank(peer) >= 0 {
		// A queue that reaches no window keeps kernels from taking the mapping.
		entry.Queued, entry.Inbox = true, uint64(s.tables.Atomic)
	}
	return entry
}
