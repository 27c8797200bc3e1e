package env

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Defaults of [Timeout] and [WaitTimeout].
const (
	DefaultTimeout     = 2 * time.Minute
	DefaultWaitTimeout = 10 * time.Minute
)

// Get returns the variable's value, or "" when it is unset. A pair of quotes round the value, which
// env files and job templates often leave in, is removed.
func (v Var) Get() string {
	s := strings.TrimSpace(os.Getenv(string(v)))
	if n := len(s); n >= 2 && s[0] == s[n-1] && (s[0] == '"' || s[0] == '\'') {
		s = strings.TrimSpace(s[1 : n-1])
	}
	return s
}

// IsSet reports whether the variable has a value.
func (v Var) IsSet() bool { return v.Get() != "" }

// Assign returns "NAME=value", an entry for a child's environment.
func (v Var) Assign(value any) string { return fmt.Sprintf("%s=%v", v, value) }

// Errorf returns an error that shows the variable and its value, followed by what is wrong with it.
func (v Var) Errorf(format string, args ...any) error {
	return &Error{Var: v, Value: v.Get(), Err: fmt.Errorf(format, args...)}
}

// An Error reports a value that cannot be read.
type Error struct {
	Var   Var
	Value string
	Err   error
}

func (e *Error) Error() string { return fmt.Sprintf("%s=%.100q: %v", e.Var, e.Value, e.Err) }
func (e *Error) Unwrap() error { return e.Err }

// Parse returns parse of the variable's value, or fallback when it is unset.
func Parse[T any](v Var, fallback T, parse func(string) (T, error)) (T, error) {
	s := v.Get()
	if s == "" {
		return fallback, nil
	}
	x, err := parse(s)
	if err != nil {
		return fallback, v.Errorf("%w", err)
	}
	return x, nil
}

// Int reads a decimal integer from low to high, both included.
func (v Var) Int(fallback, low, high int) (int, error) {
	return Parse(v, fallback, func(s string) (int, error) {
		n, err := strconv.Atoi(s)
		if err != nil || n < low || n > high {
			return 0, fmt.Errorf("want a whole number from %d to %d", low, high)
		}
		return n, nil
	})
}

// Bool reads on, true, yes or 1, or their opposites, in any letter case.
func (v Var) Bool(fallback bool) (bool, error) {
	return Parse(v, fallback, func(s string) (bool, error) {
		switch strings.ToLower(s) {
		case "1", "on", "true", "yes":
			return true, nil
		case "0", "off", "false", "no":
			return false, nil
		}
		return false, fmt.Errorf("want on or off")
	})
}

// Choice reads one of the given lower-case words, in any letter case.
func (v Var) Choice(fallback string, choices ...string) (string, error) {
	return Parse(v, fallback, func(s string) (string, error) {
		if s = strings.ToLower(s); slices.Contains(choices, s) {
			return s, nil
		}
		return "", fmt.Errorf("want one of %s", strings.Join(choices, ", "))
	})
}

// List returns the items of a comma list, trimmed and without the empty ones.
func (v Var) List() []string {
	var items []string
	for item := range strings.SplitSeq(v.Get(), ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// Duration reads a positive duration with its unit, as 30s or 10m.
func (v Var) Duration(fallback time.Duration) (time.Duration, error) {
	return Parse(v, fallback, func(s string) (time.Duration, error) {
		d, err := time.ParseDuration(strings.ToLower(s))
		if err != nil || d <= 0 {
			return 0, fmt.Errorf("want a positive duration with its unit, as 30s or 10m")
		}
		return d, nil
	})
}

// DurationOrOff is like [Var.Duration], and reads "off" as zero.
func (v Var) DurationOrOff(fallback time.Duration) (time.Duration, error) {
	if strings.EqualFold(v.Get(), "off") {
		return 0, nil
	}
	d, err := v.Duration(fallback)
	if err != nil {
		return fallback, v.Errorf("want off, or a positive duration with its unit, as 30s or 10m")
	}
	return d, nil
}
