// Package errmsg holds what the errors of all packages share: the names of ranks, text that is safe for a terminal, the
// mark of a refused argument, and advice that is given in more than one place.
package errmsg

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"
)

const (
	maxNamed = 8    // ranks that a list names
	maxText  = 2048 // bytes kept of another rank's text
)

// Host returns this host's name, or "" when it has none.
var Host = sync.OnceValue(func() string {
	name, _ := os.Hostname()
	return name
})

// Rank returns "rank 3 (node-b)", or "rank 3" when the host is not known.
func Rank(rank int, host string) string {
	if host == "" {
		return fmt.Sprintf("rank %d", rank)
	}
	return fmt.Sprintf("rank %d (%s)", rank, Text(host))
}

// Ranks returns "rank 1, rank 4 and rank 5". A long list ends in "and 12 more".
func Ranks(ranks []int) string {
	var names []string
	for _, rank := range ranks[:min(len(ranks), maxNamed)] {
		names = append(names, Rank(rank, ""))
	}
	if more := len(ranks) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	last := len(names) - 1
	if last < 1 {
		return strings.Join(names, "")
	}
	return strings.Join(names[:last], ", ") + " and " + names[last]
}

// Text turns text from another process into one [Printable] line of bounded length.
func Text(s string) string {
	s = Printable(strings.ReplaceAll(s[:min(len(s), maxText+1)], "\n", " "))
	if len(s) > maxText {
		s = strings.ToValidUTF8(s[:maxText-len("...")], "") + "..."
	}
	return s
}

// Printable makes text safe for a terminal. It spells out, as Go escapes, whatever is not a visible character or a
// space: control characters, changes of writing direction and bytes that are not UTF-8.
func Printable(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, n := utf8.DecodeRuneInString(s)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || n > 1) {
			b.WriteString(s[:n])
		} else {
			b.WriteString(strings.Trim(strconv.Quote(s[:n]), `"`))
		}
		s = s[n:]
	}
	return b.String()
}

// CannotQueue says which rank could not queue which call. It returns nil, and an error that holds a Fault, as they are,
// since a fault begins with the rank to blame.
func CannotQueue[Fault error](rank int, call string, err error) error {
	if _, failed := errors.AsType[Fault](err); failed || err == nil {
		return err
	}
	return fmt.Errorf("rank %d: cannot queue the %s: %w", rank, call, err)
}
