// Package blame words the parts of errors that name ranks or repeat what another rank said.
package blame

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"unicode"
)

const (
	maxNamed = 8    // ranks spelt out in a list
	maxText  = 2048 // bytes kept of another rank's words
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

// Text makes words from another process fit for a terminal: one line, of bounded length, without
// control characters.
func Text(s string) string {
	if len(s) > maxText {
		s = s[:maxText-len("...")] + "..."
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, strings.ToValidUTF8(s, "?"))
}
