package core

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/multipeer/multipeer/internal/backend/driver"
)

// Lifetimes is a table by which graphs find out that an object which their kernels use, such as a window, has been
// freed. Each object has a word in device memory. A kernel is given the word's address and its value, and the value
// changes when the object is freed.
type Lifetimes struct {
	dev *Device
	at  func(address uint64) *Lifetime
	// pinned is set once another library's graph may read the words. They then stay allocated until the process ends.
	pinned atomic.Bool

	mu     sync.Mutex
	blocks []Object[driver.Memory]
	used   int // words of the last block
	spare  []lifetimeWord
}

const (
	lifetimeWordBytes  = 4
	lifetimeBlockBytes = 64 << 10
	// closedByte fills the words of a closed table: see multipeer::detail::kClosed.
	closedByte = 0xff
)

type lifetimeWord struct {
	block   *Resource
	address uint64
	serial  uint32
}

// NewLifetimes allocates a table with room for 16,384 lifetimes. It allocates again when that is full.
//
// A capture calls at with each address that a launch or a copy is given. The function returns the lifetime of the
// memory there, or a zero Lifetime.
func (d *Device) NewLifetimes(at func(address uint64) *Lifetime) (*Lifetimes, error) {
	t := &Lifetimes{dev: d, at: at}
	if err := t.grow(); err != nil {
		return nil, err
	}
	d.lifetimes.Store(t, nil)
	return t, nil
}

// LifetimesAt returns the lifetimes that the device's tables have for the memory at an address.
func (d *Device) LifetimesAt(address uint64) (found []*Lifetime) {
	for table := range d.lifetimes.Range {
		if l := table.(*Lifetimes).at(address); l.CanEnd() {
			found = append(found, l)
		}
	}
	return found
}

func (t *Lifetimes) grow() error {
	block, err := Create(t.dev, "the table of lifetimes", func(d driver.Device) (driver.Memory, error) { return d.Alloc(lifetimeBlockBytes) })
	if err != nil {
		return fmt.Errorf("allocating %d bytes: %w", lifetimeBlockBytes, err)
	}
	t.blocks, t.used = append(t.blocks, block), 0
	return nil
}

// Begin gives a zero Lifetime a word of the table. Once freed returns an error, Stream.Replay refuses with that error
// any graph that uses the lifetime.
func (t *Lifetimes) Begin(l *Lifetime, freed func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.spare) - 1; last >= 0 {
		l.word, t.spare = t.spare[last], t.spare[:last]
	} else {
		if t.used*lifetimeWordBytes == lifetimeBlockBytes {
			if err := t.grow(); err != nil {
				return err
			}
		}
		block := t.blocks[len(t.blocks)-1]
		l.word = lifetimeWord{block: block.Resource, address: block.Driver.Ptr() + uint64(t.used*lifetimeWordBytes)}
		t.used++
	}
	l.table, l.freed = t, freed
	return nil
}

// Close ends all the lifetimes. A kernel that checks one afterwards has no transport left to report to, and traps.
func (t *Lifetimes) Close() (err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.dev.lifetimes.Delete(t)
	pinned := t.pinned.Swap(false)
	for _, block := range t.blocks {
		if pinned {
			err = errors.Join(err, block.Use(func() error { return t.dev.Driver.Fill(block.Driver.Ptr(), closedByte, lifetimeBlockBytes) }))
		}
		err = errors.Join(err, block.Close())
	}
	return err
}

// A Lifetime is the state of a device.Lifetime. The zero Lifetime never ends.
type Lifetime struct {
	table    *Lifetimes
	word     lifetimeWord
	freed    func() error
	ended    atomic.Bool
	external atomic.Bool
}

// CanEnd is false for the zero Lifetime.
func (l *Lifetime) CanEnd() bool { return l.table != nil }

// Ended reports whether End has been called.
func (l *Lifetime) Ended() bool { return l.ended.Load() }

// Word returns the address of the lifetime's word, and the value that it has until the lifetime ends.
func (l *Lifetime) Word() (address uint64, serial uint32) { return l.word.address, l.word.serial }

// Memory returns the allocation that holds the word.
func (l *Lifetime) Memory() *Resource { return l.word.block }

// Check returns an error if a graph must no longer use the object.
func (l *Lifetime) Check() error {
	if err := l.freed(); err != nil || !l.ended.Load() {
		return err
	}
	return errors.New("it uses something that has been freed")
}

// MarkExternal notes that another library may use the object, on streams that the device does not know.
func (l *Lifetime) MarkExternal() { l.external.Store(true) }

// Pin is for a launch that another library captures. It marks the object as external, and keeps its word allocated
// until the process ends.
func (l *Lifetime) Pin() error {
	l.MarkExternal()
	l.table.pinned.Store(true)
	return l.table.dev.Pin(l.word.block)
}

// DrainExternal waits for the work of other libraries that may be using the object. Before MarkExternal there is none.
// After it, that is all work of the process on the GPU, as for cudaFree, and no stream may be under capture meanwhile.
func (l *Lifetime) DrainExternal(ctx context.Context) error {
	if !l.CanEnd() || !l.external.Load() {
		return nil
	}
	return l.table.dev.syncProcess(ctx)
}

// End makes the check fail in every kernel that starts from now on. It waits for no kernel. Once it has succeeded,
// another call does nothing.
func (l *Lifetime) End() error {
	if !l.CanEnd() || l.ended.Swap(true) {
		return nil
	}
	t, next := l.table, l.word
	next.serial++
	value := binary.NativeEndian.AppendUint32(nil, next.serial)
	if err := next.block.Use(func() error { return t.dev.Driver.Write(next.address, value) }); err != nil {
		l.ended.Store(false)
		return fmt.Errorf("marking an object as freed in the device's memory: %w", err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if next.serial < 1<<31 { // The word is retired before a serial could repeat, or equal kClosed.
		t.spare = append(t.spare, next)
	}
	return nil
}
