package cuda

import (
	"fmt"
	"strings"

	"github.com/multipeer/multipeer/internal/abi/dl"
)

// A Result is a CUresult. It is an error, so that errors.Is can look for it in an [Error].
type Result int32

// The results that are told apart.
const (
	ErrInvalidValue       Result = 1
	ErrOutOfMemory        Result = 2
	ErrStubLibrary        Result = 34
	ErrDeviceUnavailable  Result = 46
	ErrNoDevice           Result = 100
	ErrNoBinaryForGPU     Result = 209
	ErrNVLink             Result = 220
	ErrPTXVersion         Result = 222
	ErrContained          Result = 226
	ErrInvalidHandle      Result = 400
	ErrIllegalState       Result = 401
	ErrNotFound           Result = 500
	ErrNotReady           Result = 600
	ErrPeerAlreadyEnabled Result = 704
	ErrTooManyPeers       Result = 711
	ErrNotPermitted       Result = 800
	ErrNotSupported       Result = 801
	ErrSystemNotReady     Result = 802
)

func (r Result) Error() string { return fmt.Sprint("CUDA error ", int32(r)) }

// An Error is a failed call.
type Error struct {
	Func   string
	Result Result
	Text   string // the driver's words
}

func (e *Error) Error() string {
	text := fmt.Sprintf("%s: %s (%v)", e.Func, e.Text, e.Result)
	if e.Result == ErrNVLink || e.Result == ErrContained {
		text += "; a kernel's access over NVLink has failed, as when a link or a peer's GPU or host is lost. " +
			"This process cannot use CUDA any more, so Shrink cannot help: start it again"
	}
	return text
}

func (e *Error) Unwrap() error { return e.Result }

func (d *Driver) failed(symbol string, status int32) error {
	err := &Error{Func: strings.TrimSuffix(symbol, "_v2"), Result: Result(status), Text: "failed"}
	if err.Result == ErrNotReady {
		return ErrNotReady // polled for, so it must be cheap
	}
	var text *byte
	if d.errorString(status, &text) == 0 {
		err.Text = dl.String(text)
	}
	return err
}

// BlamesArgument reports whether the driver refused a value that it was given, and did not itself fail.
func (r Result) BlamesArgument() bool { return r == ErrInvalidValue }
