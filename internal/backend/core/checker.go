package core

import (
	"slices"

	"github.com/multipeer/multipeer/internal/backend/driver"
)

// A Checker is the checking mode of a transport on the device. While there is one, kernels are compiled for that mode.
type Checker interface {
	// Sign puts the name of a launch's work in the handles among its arguments, which lie end to end.
	Sign(name string, args []byte, sizes []int)
	// Around calls queue, and queues its own checks before and after that work. The stream is not being captured.
	Around(stream driver.Stream, wrapped bool, name string, queue func() error) error
}

// AddChecker has a checker see all launches, until remove is called.
func (d *Device) AddChecker(c Checker) (remove func()) {
	d.changeCheckers(func(all []Checker) []Checker { return append(all, c) })
	return func() {
		d.changeCheckers(func(all []Checker) []Checker {
			return slices.DeleteFunc(all, func(other Checker) bool { return other == c })
		})
	}
}

func (d *Device) changeCheckers(change func([]Checker) []Checker) {
	d.checkersMu.Lock()
	defer d.checkersMu.Unlock()
	d.checkers.Store(new(change(slices.Clone(d.Checkers()))))
}

// Checkers returns the device's checkers. The caller must not change the list.
func (d *Device) Checkers() []Checker {
	if all := d.checkers.Load(); all != nil {
		return *all
	}
	return nil
}
