// Package core holds the state behind the types of package device. The library's own packages need more of a device
// than its users do: its back end, and a way to tie their own objects and failures to it. They reach that with [Of],
// which users cannot import.
package core

import (
	"context"
	"io"
	"sync"
	"sync/atomic"

	"github.com/multipeer/multipeer/internal/backend/driver"
)

// Hidden is embedded in a public type, under an unexported name, to hold the type's state. It gives that type no
// exported field or method.
type Hidden[T any] struct{ state T }

func (h *Hidden[T]) hiddenState() *T { return &h.state }

// Of returns the state of a value whose type embeds [Hidden]. For example, that of a *device.Device is a [*Device].
func Of[T any](public interface{ hiddenState() *T }) *T { return public.hiddenState() }

// A Device is the state of a device.Device.
type Device struct {
	// Object's Driver may be asked about the device even after Close. All else needs Use.
	Object[driver.Device]
	Info    driver.Info
	Watches Watches

	lifetimes sync.Map // Its keys are the open *Lifetimes.
	pinned    sync.Map // Its keys are the *Resources that were given to Pin.

	checkersMu sync.Mutex
	checkers   atomic.Pointer[[]Checker] // replaced and never changed

	onceMu sync.Mutex
	once   map[any]any
}

// Init makes a zero Device the owner of a back end.
func (d *Device) Init(drv driver.Device) {
	d.Object = Object[driver.Device]{newResource("the device", drv), drv}
	d.Info, d.once = drv.Info(), map[any]any{}
}

// An Object is one of a back end's objects, with the resource that guards it.
type Object[T io.Closer] struct {
	*Resource
	Driver T
}

// Create makes an object on an open device. Closing the object, or else the device, destroys it. Errors call the
// object by the given name, as "the buffer".
func Create[T io.Closer](d *Device, name string, build func(driver.Device) (T, error)) (o Object[T], err error) {
	err = d.Use(func() error {
		if o.Driver, err = build(d.Driver); err != nil {
			return err
		}
		o.Resource = newResource(name, o.Driver)
		return d.adopt(o.Resource)
	})
	return o, err
}

// Once returns what build has made for the key on this device. It calls build until that has succeeded once.
func Once[T any](d *Device, key any, build func() (T, error)) (T, error) {
	d.onceMu.Lock()
	defer d.onceMu.Unlock()
	if made, ok := d.once[key].(T); ok {
		return made, nil
	}
	made, err := build()
	if err == nil {
		d.once[key] = made
	}
	return made, err
}

// Pin keeps an object from being destroyed for as long as the process runs. It is for what another library's graph
// uses, since nothing tells when that graph is replayed or destroyed.
func (d *Device) Pin(r *Resource) error {
	if _, pinned := d.pinned.LoadOrStore(r, nil); pinned {
		return nil
	}
	err := r.acquire()
	if err != nil {
		d.pinned.Delete(r)
	}
	return err
}

// UnpinAll undoes each Pin, as the end of the process would. Tests call it before they check for leaks.
func (d *Device) UnpinAll() error {
	var pinned Uses
	for r := range d.pinned.Range {
		d.pinned.Delete(r)
		pinned = append(pinned, r.(*Resource))
	}
	return pinned.Release()
}

// syncProcess waits for all work of this process on the GPU. If ctx ends first, the driver's wait goes on.
func (d *Device) syncProcess(ctx context.Context) error {
	done := make(chan error, 1)
	go func() { done <- d.Use(d.Driver.SyncProcess) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
