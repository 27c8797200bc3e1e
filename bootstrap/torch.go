package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/multipeer/multipeer/bootstrap/internal/rendezvous"
	"github.com/multipeer/multipeer/bootstrap/internal/torchstore"
	"github.com/multipeer/multipeer/internal/control"
	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/wire"
)

const (
	torchLocalSize  env.Var = "LOCAL_WORLD_SIZE"
	torchHost       env.Var = "MASTER_ADDR"
	torchPort       env.Var = "MASTER_PORT"
	torchRunID      env.Var = "TORCHELASTIC_RUN_ID"
	torchAgentStore env.Var = "TORCHELASTIC_USE_AGENT_STORE"

	defaultTorchPort = 29500
	// noRunID is torchrun's id of every job that was given none.
	noRunID = "none"

	// privateSuffix follows an id in the store if rank 0 has added its user's secret.
	privateSuffix = " private"

	// storeProbeLimit bounds the question whether a port's holder is a store.
	storeProbeLimit = 2 * time.Second
	storePause      = 50 * time.Millisecond
)

func startTorch(ctx context.Context, start env.Start) (*connected, error) {
	p, err := readPlace(start.Rank, start.Size, start.LocalRank)
	if err != nil {
		return nil, err
	}
	agentStore, err := torchAgentStore.Bool(false)
	if err != nil {
		return nil, err
	}
	job := ""
	// An agent's store serves one job, whatever its id, and even if its hosts are in several allocations.
	if id := torchRunID.Get(); id != "" && (id != noRunID || agentStore && !env.Addr.IsSet()) {
		job = torchRunID.Assign(id)
	}
	if p.size == 1 || env.Addr.IsSet() {
		return meetAtAddr(ctx, p, job)
	}
	a := address{host: strings.Trim(torchHost.Get(), "[]"), job: job}
	if !plausibleHost(a.host) {
		return nil, torchHost.Errorf("want the name or address of rank 0's host, without a port")
	}
	if a.port, err = env.Parse(torchPort, defaultTorchPort, parsePort); err != nil {
		return nil, err
	}
	localSize, _ := torchLocalSize.Int(0, 0, control.MaxSize)
	// A loopback address does not show that the job has one host: Kubernetes operators give one to the first pod alone.
	p.oneHost = localSize == p.size
	if agentStore {
		return meet(ctx, p, a.meetThroughStore)
	}
	return meet(ctx, p, a.meetAtMasterPort)
}

// meetAtMasterPort meets at the address itself, unless the program has opened PyTorch's store there.
func (a address) meetAtMasterPort(ctx context.Context, r rendezvous.Rank) (rendezvous.Result, error) {
	if r.Rank == 0 {
		l, err := a.listen(ctx, r.OneHost)
		switch {
		case err == nil:
			return a.hostAt(ctx, r, l)
		case errors.Is(err, syscall.EADDRINUSE) && a.holdsStore(ctx):
			return a.meetThroughStore(ctx, r)
		}
		return rendezvous.Result{}, a.explain(ctx, r, err)
	}
	isStore := errors.New("the port holds a store")
	met, err := rendezvous.Join(ctx, r, func(ctx context.Context, _ error) (rendezvous.Root, error) {
		// Look for a store first, because a store never answers our handshake, whereas rank 0 closes
		// a store client's connection at once.
		if a.holdsStore(ctx) {
			return rendezvous.Root{}, isStore
		}
		return a.root(r)
	})
	if errors.Is(err, isStore) {
		return a.meetThroughStore(ctx, r)
	}
	return met, err
}

func (a address) holdsStore(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, storeProbeLimit)
	defer cancel()
	store, err := torchstore.Dial(ctx, a.String())
	if err == nil {
		store.Close()
	}
	return err == nil
}

// meetThroughStore passes a unique id through the store at the address.
//
// The store outlives a restart of the ranks. The key cannot carry torchrun's count of restarts, since
// each node keeps its own and they drift apart. Instead rank 0 blanks the key after its meeting, and in
// case it was killed before that, the others read the key anew after every failed try.
func (a address) meetThroughStore(ctx context.Context, r rendezvous.Rank) (rendezvous.Result, error) {
	private := r.OneHost || a.loopback()
	secret, err := a.secretBesideStore(r, private)
	if err != nil {
		return rendezvous.Result{}, err
	}
	store, err := a.dialStore(ctx)
	if err != nil {
		return rendezvous.Result{}, fmt.Errorf("rank %d: cannot reach PyTorch's store at %v (%s, %s): %w", r.Rank, a, torchHost, torchPort, err)
	}
	defer store.Close()
	key := "multipeer/" + torchRunID.Get() + "/id"
	if r.Rank == 0 {
		return hostThroughStore(ctx, r, store, key, secret)
	}
	var tried UniqueID
	return rendezvous.Join(ctx, r, func(ctx context.Context, failed error) (rendezvous.Root, error) {
		id, rootIsPrivate, err := readID(ctx, store, key)
		if err != nil {
			return rendezvous.Root{}, fmt.Errorf("rank 0's address did not reach rank %d through PyTorch's store; check that it starts: %w", r.Rank, err)
		}
		// Rank 0 posts its id before it answers anybody, so an id that is still there after a refusal is not stale.
		if refusal, ok := errors.AsType[*rendezvous.RefusedError](failed); ok && refusal.Answered && id == tried {
			return rendezvous.Root{}, refusal
		}
		tried = id
		secret, err := a.secretBesideStore(r, private || rootIsPrivate)
		if err != nil {
			return rendezvous.Root{}, err
		}
		root, err := id.root(secret)
		root.MayBeStale = true
		return root, err
	})
}

// secretBesideStore returns what the ranks add to the secret that passes through the store, which all who reach
// the store can read and replace. If the job may be on one host it is private, and they add their user's own. Ranks of several
// hosts may share no home, and cannot find that out in a way that a writer to the store could not fake, so they add only a token.
func (a address) secretBesideStore(r rendezvous.Rank, private bool) (rendezvous.Secret, error) {
	if private {
		return privateSecret(a.job, r)
	}
	return openSecret(a.job, r.Size), nil
}

func (a address) dialStore(ctx context.Context) (*torchstore.Client, error) {
	for {
		store, err := torchstore.Dial(ctx, a.String())
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return store, err
		}
		if stop := pause(ctx); stop != nil {
			return nil, fmt.Errorf("%w: %w", err, stop)
		}
	}
}

func hostThroughStore(ctx context.Context, r rendezvous.Rank, store *torchstore.Client, key string, secret rendezvous.Secret) (rendezvous.Result, error) {
	var proven []netip.Addr
	if used := store.LocalAddr(); r.OneHost {
		proven = append(proven, wire.Loopback)
	} else if !used.IsLoopback() && used.Zone() == "" {
		proven = append(proven, used)
	}
	root, err := listen(ctx, proven...)
	if err != nil {
		return rendezvous.Result{}, err
	}
	defer root.Close()
	text := root.id.text()
	if secret.File != "" {
		text += privateSuffix
	}
	if err := store.Set(ctx, key, text); err != nil {
		return rendezvous.Result{}, fmt.Errorf("rank 0: cannot write to PyTorch's store: %w", err)
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveLimit)
		defer cancel()
		_ = store.Set(ctx, key, "") // readers survive a stale id too
	}()
	return rendezvous.Host(ctx, r, root.listener, root.id.secret(secret))
}

func readID(ctx context.Context, store *torchstore.Client, key string) (id UniqueID, private bool, err error) {
	for {
		text, err := store.Get(ctx, key)
		if err != nil {
			return id, false, err
		}
		if text != "" {
			text, private = strings.CutSuffix(text, privateSuffix)
			err := id.UnmarshalText([]byte(text))
			return id, private, err
		}
		if err := pause(ctx); err != nil {
			return id, false, err
		}
	}
}

func pause(ctx context.Context) error {
	select {
	case <-time.After(storePause):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
