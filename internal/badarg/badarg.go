// Package badarg makes the errors for refused arguments and settings.
package badarg

import (
	"errors"
	"fmt"
)

// Err is device.ErrBadArgument.
var Err = errors.New("bad argument")

type markedError struct{ error }

func (e markedError) Unwrap() error      { return e.error }
func (markedError) Is(target error) bool { return target == Err }

// Mark returns an error with the text of err that also matches [Err], or nil for nil.
func Mark(err error) error {
	if err == nil {
		return nil
	}
	return markedError{err}
}

// Errorf is [fmt.Errorf] for an error that matches [Err].
func Errorf(format string, args ...any) error { return Mark(fmt.Errorf(format, args...)) }
