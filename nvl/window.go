package nvl

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/multipeer/multipeer/internal/layout"
	"github.com/multipeer/multipeer/internal/subtransport"
)

// A window is shared with each peer in the way that the pair's trial has proved.
type window struct {
	*region
	size int
	ways []Sharing
}

func (c *connector) Alloc(size int) (subtransport.Memory, error) {
	var ways []Sharing
	for _, path := range c.result.paths {
		if !slices.Contains(ways, path.way) {
			ways = append(ways, path.way)
		}
	}
	r, err := c.newRegion(size, ways)
	if err != nil {
		return nil, err
	}
	return &window{region: r, size: size, ways: ways}, nil
}

func (w *window) Offer() (json.RawMessage, error) {
	handles := map[Sharing]handle{}
	for _, way := range w.ways {
		h, err := w.export(way)
		if err != nil {
			return nil, fmt.Errorf("cannot export the window by %s: %w", way, err)
		}
		handles[way] = h
	}
	return json.Marshal(handles)
}

func (w *window) Map(ctx context.Context, offers []json.RawMessage, parts []layout.Part) error {
	for _, peer := range w.owner.result.Peers() {
		way := w.owner.result.Sharing(peer)
		if err := w.mapOffer(ctx, peer, way, offers[peer]); err != nil {
			return fmt.Errorf("cannot map rank %d's part of the window by %s: %w", peer, way, err)
		}
		parts[peer].Mapped = uint64(w.mapped[peer].Ptr())
	}
	return nil
}

func (w *window) mapOffer(ctx context.Context, peer int, way Sharing, offer json.RawMessage) error {
	var handles map[Sharing]handle
	if err := json.Unmarshal(offer, &handles); err != nil {
		return err
	}
	return w.mapPeer(ctx, peer, handles[way], w.size)
}
