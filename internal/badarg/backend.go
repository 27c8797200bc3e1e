package badarg

import (
	"errors"
	"syscall"

	"github.com/multipeer/multipeer/internal/cuda"
	"github.com/multipeer/multipeer/internal/driver"
)

// UnlessFailure is [Mark] for a call in which a device's back end looks at a caller's value, such as a GPU's
// name or an address. It leaves out failures of the driver or the system, and what they lack.
func UnlessFailure(err error) error {
	result, fromDriver := errors.AsType[cuda.Result](err)
	_, fromSystem := errors.AsType[syscall.Errno](err)
	if fromDriver && result != cuda.ErrInvalidValue || fromSystem || errors.Is(err, driver.ErrNotSupported) {
		return err
	}
	return Mark(err)
}
