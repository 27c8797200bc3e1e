package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/backend/core"
	"github.com/multipeer/multipeer/internal/errmsg"
	"github.com/multipeer/multipeer/internal/waits"
	"github.com/multipeer/multipeer/transport/internal/heap"
)

// TokenBytes is the size of a [Token].
const TokenBytes = 32

// A Token lets any rank of the transport read and write one buffer of another, until that withdraws it. It cannot be
// guessed, and may travel by any means.
type Token [TokenBytes]byte

// ErrBadToken matches the error for a token that has been withdrawn, or that this transport has never given out. That
// error also matches [device.ErrBadArgument], and the transport still works.
var ErrBadToken = heap.ErrBadToken

// RegisterLocal makes a window of the caller's own buffer, in which no other rank has a part. It is not collective, and
// takes the buffers that [MultiPeerTransport.Register] takes.
//
// The window can be this rank's end of any put, get or collective. Peers reach it only by a token: see [Window.Share].
func (t *MultiPeerTransport) RegisterLocal(buffer device.Ptr, bytes int) (*Window, error) {
	return t.windows.addAlone(context.Background(), func(context.Context) (*heap.Block, error) {
		return t.windows.heap.RegisterLocal(buffer, bytes)
	})
}

// Share returns a new token for a window from [MultiPeerTransport.RegisterLocal], or for a slice of one. Any number
// of ranks may open it.
func (w *Window) Share() (token Token, err error) {
	s, block := w.set, w.whole.block
	if err := s.health.Err(); err != nil {
		return Token{}, err
	}
	err = s.runAlone(context.Background(), func(context.Context) error {
		if block.Owner() != s.job.Rank || block.Opened() || w.Size() == 0 {
			return errmsg.BadArgumentf("only a buffer that this rank has registered alone, or a slice of it that is not empty, can have a token")
		}
		if err := s.retain(w.whole); err != nil { // so that Free cannot miss the token
			return err
		}
		made, err := s.heap.Share(block, heap.Range{Offset: w.start, Size: w.Size()})
		token = Token(made)
		return errors.Join(err, s.release(w.whole))
	})
	return token, err
}

// Open returns a window whose one part is the buffer that a token stands for. It is the far end of puts, gets, flags and
// atomics with the peer [Window.Owner]. It is not collective: the owner's program makes no call for it, and its kernels
// may be running.
//
// Free the window when you are done with it, whether or not the token has been withdrawn. Until then this rank may
// keep the owner's allocation mapped.
func (t *MultiPeerTransport) Open(ctx context.Context, token Token) (*Window, error) {
	return t.windows.addAlone(ctx, func(ctx context.Context) (*heap.Block, error) {
		block, err := t.windows.heap.Open(ctx, heap.Token(token))
		if err != nil {
			return nil, fmt.Errorf("cannot open a token: %w", err)
		}
		return block, nil
	})
}

// Withdraw ends a token that this rank has given out. When it returns nil, no rank touches the buffer by that token any
// more. It is not collective, waits for none of this rank's kernels, and also works after the transport has failed.
//
// It first tells the ranks that have opened the token. Their later host calls with it return [ErrBadToken], and those
// that they have queued get a second to end. After that a kernel's call is refused as withdrawn.
//
// A rank that does not answer delays Withdraw by a second. Only a mapped peer that has stopped in the middle of a copy
// can hold it up for longer. If ctx or Config.Timeout ends first, the error names that rank: keep the buffer, and call
// Withdraw again.
func (t *MultiPeerTransport) Withdraw(ctx context.Context, token Token) error {
	return t.windows.runAlone(ctx, func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, t.config.Timeout)
		defer cancel()
		if err := t.windows.heap.Withdraw(ctx, heap.Token(token)); err != nil {
			return fmt.Errorf("cannot withdraw a token: %w", err)
		}
		return nil
	})
}

// Owner returns the one rank that has a part, for a window from RegisterLocal or Open. For any other it returns -1.
func (w *Window) Owner() int { return w.whole.block.Owner() }

// runAlone makes a call that is not collective. Close ends its context, and waits for it.
func (s *windowSet) runAlone(ctx context.Context, call func(context.Context) error) error {
	s.alone.RLock()
	defer s.alone.RUnlock()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.health.Open(), func() { cancel(ErrClosed) })()
	switch {
	case s.health.Closed():
		return ErrClosed
	case !s.view.Load().exchanged:
		return ErrNotExchanged
	}
	defer s.health.Calls.Begin(waits.Saying("a call on a token or its window is under way")).End()
	if err := call(ctx); err != nil {
		return fmt.Errorf("rank %d: %w", s.job.Rank, err)
	}
	return nil
}

// addAlone makes a window of the block that obtain returns.
func (s *windowSet) addAlone(ctx context.Context, obtain func(context.Context) (*heap.Block, error)) (w *Window, err error) {
	if err := s.health.Err(); err != nil {
		return nil, err
	}
	err = s.runAlone(ctx, func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.health.Life(), cancel)()
		block, err := obtain(ctx)
		if err != nil {
			return err
		}
		if w, err = s.newWindow(nil, block); err != nil {
			return errors.Join(err, s.heap.FreeAlone(block))
		}
		return nil
	})
	if err != nil {
		return nil, cmp.Or(s.health.Err(), err)
	}
	return w, nil
}

// freeAlone frees a window from RegisterLocal or Open. It works after a failure too, since the owner wants its buffer back.
func (s *windowSet) freeAlone(ctx context.Context, w *Window) error {
	return s.runAlone(ctx, func(ctx context.Context) error {
		w.whole.oneFree.Lock()
		defer w.whole.oneFree.Unlock()
		if w.whole.freed.Load() {
			return nil
		}
		if err := s.forbidRetains(w.whole); err != nil {
			return err
		}
		defer s.allowRetains(w.whole)
		withdrawing, cancel := context.WithTimeout(ctx, s.job.Timeout)
		defer cancel()
		block := w.whole.block
		if err := s.heap.WithdrawAll(withdrawing, block); err != nil {
			return fmt.Errorf("cannot withdraw the window's tokens: %w", err)
		}
		if err := s.awaitKernels(ctx, w); err != nil {
			return err
		}
		// A put from the buffer may still be on its way. After a failure it is lost, and the networks let go all the same.
		if !block.Opened() && s.health.Life().Err() == nil {
			if err := s.links.Drain(ctx); err != nil && s.health.Life().Err() == nil {
				return err
			}
		}
		if err := core.Of(w.whole.lifetime).End(); err != nil {
			return err
		}
		s.forget(w)
		return s.heap.FreeAlone(block)
	})
}

// stopAlone returns when no call of runAlone is running, and no peer can reach a buffer by a token. Close has begun.
func (s *windowSet) stopAlone(ctx context.Context) error {
	s.alone.Lock()
	defer s.alone.Unlock()
	if s.heap == nil {
		return nil
	}
	return s.heap.WithdrawAll(ctx, nil)
}
