package control

// This file builds a mesh with one all-gather on a bootstrap, in which the ranks tell each other where they listen.

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/wire"
)

// A Bootstrap is what this package needs of a bootstrap.Bootstrap: an all-gather that exists already.
type Bootstrap interface {
	Rank() int
	Size() int
	AllGather(ctx context.Context, mine []byte) ([][]byte, error)
}

// ProvenAddrs returns the addresses at which other ranks are known to reach this one, if boot knows any.
func ProvenAddrs(boot Bootstrap) []netip.Addr {
	if p, ok := boot.(interface{ ProvenAddrs() []netip.Addr }); ok {
		return p.ProvenAddrs()
	}
	return nil
}

// parent returns the mesh behind boot, if it has one and the group is all its ranks in their order.
func (g Group) parent(boot Bootstrap) *Mesh {
	if over, ok := boot.(interface{ Mesh() *Mesh }); ok && len(g.Members) == boot.Size() && slices.IsSorted(g.Members) {
		return over.Mesh()
	}
	return nil
}

// bootstrapGrace is how long a bootstrap's AllGather may take to return its own error after its context has ended.
const bootstrapGrace = 10 * linkGrace

// An offer is what a rank tells the others through the bootstrap. Its length is fixed, for the sake of bootstraps that
// are built on MPI_Allgather.
type offer struct {
	Magic      [4]byte
	Version    uint32
	Rank, Size uint32  // in the bootstrap
	Group      [8]byte // a digest of the members
	Secret     [16]byte
	Endpoint   [wire.EndpointLen]byte
	Error      [245]byte // why the rank cannot join, padded with zeros
}

var offerMagic = [4]byte{'m', 'p', 'c', 'd'}

// A Group says which ranks of a bootstrap form a mesh.
type Group struct {
	Members []int // the bootstrap's ranks in the mesh's order; empty for a rank that joins none
	Timeout time.Duration
	Err     error // this rank cannot join; the call fails with it on all ranks
}

// MeshOver builds a mesh by one all-gather on boot. All of boot's ranks must call it, and the members of a group must
// give the same list. The result is nil for a rank that is in no group.
func MeshOver(ctx context.Context, boot Bootstrap, g Group) (*Mesh, error) {
	mine := offer{Magic: offerMagic, Version: wire.Version, Rank: uint32(boot.Rank()), Size: uint32(boot.Size()),
		Group: digest(g.Members), Secret: wire.NewSecret()}
	config := MeshConfig{Rank: slices.Index(g.Members, boot.Rank()), Size: len(g.Members), Timeout: g.Timeout, parent: g.parent(boot)}
	if g.Err == nil && config.Size > 1 {
		config.Listener, config.Endpoint, g.Err = openSocket(ctx, boot)
		mine.Endpoint = config.Endpoint.Encode()
	}
	if g.Err != nil {
		copy(mine.Error[:], g.Err.Error())
	}
	offers, err := exchangeOffers(ctx, boot, mine)
	if err == nil && config.Size > 1 {
		err = config.takeOffers(offers, g, boot.Rank())
	}
	if err != nil && config.Listener != nil {
		_ = config.Listener.Close()
	}
	switch {
	case g.Err != nil:
		return nil, &Fault{Rank: boot.Rank(), Reason: g.Err.Error(), cause: g.Err}
	case err != nil || config.Size == 0:
		return nil, err
	case config.Size == 1:
		return SingleMesh(), nil
	}
	return ConnectMesh(ctx, config)
}

func openSocket(ctx context.Context, boot Bootstrap) (*net.TCPListener, wire.Endpoint, error) {
	addrs, err := wire.ChooseAddrs(ProvenAddrs(boot)...)
	if err != nil {
		return nil, wire.Endpoint{}, err
	}
	return wire.Listen(ctx, addrs)
}

// takeOffers fills in the mesh's secret and the neighbours' addresses. The rank is this one's in the bootstrap.
func (c *MeshConfig) takeOffers(offers []offer, g Group, rank int) (err error) {
	for _, member := range g.Members {
		if offers[member].Group != offers[rank].Group {
			return &Fault{Rank: member, Reason: fmt.Sprintf("gave another list of ranks than rank %d, which counts it in its group", rank)}
		}
	}
	c.Secret = offers[g.Members[0]].Secret[:]
	c.Peers = map[int]wire.Endpoint{}
	for _, peer := range Dialed(c.Rank, c.Size) {
		if c.Peers[peer], err = wire.DecodeEndpoint(offers[g.Members[peer]].Endpoint); err != nil {
			return &Fault{Rank: g.Members[peer], Reason: "sent an unreadable address: " + err.Error()}
		}
	}
	return nil
}

func digest(members []int) [8]byte {
	var list []byte
	for _, member := range members {
		list = binary.AppendUvarint(list, uint64(member))
	}
	sum := sha256.Sum256(list)
	return [8]byte(sum[:])
}

func exchangeOffers(ctx context.Context, boot Bootstrap, mine offer) ([]offer, error) {
	block, err := binary.Append(nil, binary.BigEndian, mine)
	if err != nil {
		return nil, err
	}
	blocks, err := gatherOrAbandon(ctx, boot, block)
	if err != nil {
		return nil, err
	}
	if len(blocks) != boot.Size() {
		return nil, fmt.Errorf("the bootstrap's AllGather returned %d blocks for %d ranks", len(blocks), boot.Size())
	}
	offers := make([]offer, len(blocks))
	for rank, block := range blocks {
		if err := offers[rank].read(block, rank, mine); err != nil {
			return nil, &Fault{Rank: rank, Reason: err.Error()}
		}
	}
	return offers, nil
}

// read decodes the offer that should be rank's, and compares it with this rank's own.
func (o *offer) read(block []byte, rank int, mine offer) error {
	if len(block) < 8 || [4]byte(block) != offerMagic {
		return errors.New("is in another collective call on the bootstrap")
	}
	if v := binary.BigEndian.Uint32(block[4:]); v != mine.Version {
		return fmt.Errorf("speaks protocol version %d and rank %d version %d; run one version of multipeer on all ranks", v, mine.Rank, mine.Version)
	}
	if _, err := binary.Decode(block, binary.BigEndian, o); err != nil {
		return fmt.Errorf("its %d bytes were cut short by the bootstrap's AllGather", len(block))
	}
	switch {
	case o.Size != mine.Size:
		return fmt.Errorf("has size %d and rank %d has size %d", o.Size, mine.Rank, mine.Size)
	case int(o.Rank) != rank:
		return fmt.Errorf("the bootstrap's AllGather put rank %d's block in its place", o.Rank)
	case o.Error[0] != 0:
		return errors.New(errmsg.Text(string(bytes.TrimRight(o.Error[:], "\x00"))))
	}
	return nil
}

// gatherOrAbandon returns soon after ctx ends, even if the bootstrap is blocked in a call into another library.
func gatherOrAbandon(ctx context.Context, boot Bootstrap, mine []byte) ([][]byte, error) {
	var blocks [][]byte
	result := make(chan error, 1)
	go func() {
		var err error
		blocks, err = boot.AllGather(ctx, mine)
		result <- err
	}()
	var abandon <-chan time.Time
	for expired := ctx.Done(); ; {
		select {
		case err := <-result:
			return blocks, err
		case <-expired:
			expired, abandon = nil, time.After(bootstrapGrace)
		case <-abandon:
			return nil, fmt.Errorf("the bootstrap's AllGather did not return; some rank has not called it: %w", context.Cause(ctx))
		}
	}
}
