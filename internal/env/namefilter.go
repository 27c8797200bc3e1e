package env

// This file selects network interfaces and NICs by name, in the syntax that users know from
// NCCL_SOCKET_IFNAME and NCCL_IB_HCA.
//
// A filter is a comma list of prefixes, each with an optional ":port". A leading "^" makes it a list
// of what to leave out, and a leading "=" (after any "^") makes the names exact:
//
//	mlx5               every name that starts with mlx5
//	=mlx5_1:1,mlx5_2   port 1 of mlx5_1 and all ports of mlx5_2, but not mlx5_10
//	^docker,lo         everything else

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// A NameFilter is a parsed list of names. The zero NameFilter lets everything through.
type NameFilter struct {
	text    string
	exclude bool
	exact   bool
	entries []entry
}

type entry struct {
	name string
	port int // 0 for every port
}

// ParseNameFilter reads a filter. The empty text gives the zero NameFilter.
func ParseNameFilter(text string) (NameFilter, error) {
	f := NameFilter{text: strings.TrimSpace(text)}
	if f.text == "" {
		return NameFilter{}, nil
	}
	list, exclude := strings.CutPrefix(f.text, "^")
	list, exact := strings.CutPrefix(list, "=")
	f.exclude, f.exact = exclude, exact
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		e, err := f.parseEntry(item)
		if err != nil {
			return NameFilter{}, err
		}
		f.entries = append(f.entries, e)
	}
	if len(f.entries) == 0 {
		return NameFilter{}, errors.New("the list has no name")
	}
	return f, nil
}

func (f NameFilter) parseEntry(item string) (entry, error) {
	// People repeat the list's marks on each name, as in "^docker,^lo".
	if f.exclude {
		item = strings.TrimPrefix(item, "^")
	}
	if f.exact {
		item = strings.TrimPrefix(item, "=")
	}
	name, port, hasPort := strings.Cut(item, ":")
	switch {
	case strings.ContainsAny(name, "^="):
		return entry{}, fmt.Errorf("%q: ^ and = apply to the whole list and stand at its start, as in ^=a,b", item)
	case name == "" || strings.ContainsFunc(name, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsPrint(r) }):
		return entry{}, fmt.Errorf("%q is not a name; separate names with commas", item)
	case !hasPort:
		return entry{name: name}, nil
	}
	n, err := strconv.ParseUint(port, 10, 8)
	if err != nil || n == 0 {
		return entry{}, fmt.Errorf("%q: want a port from 1 to 255 after the colon", item)
	}
	return entry{name: name, port: int(n)}, nil
}

// IsZero reports whether the filter is empty, and so lets everything through.
func (f NameFilter) IsZero() bool { return len(f.entries) == 0 }

// String returns the text that the filter was read from.
func (f NameFilter) String() string { return f.text }

// Match reports whether the filter lets a name through. It is for things without ports, and ignores
// the ports in the list.
func (f NameFilter) Match(name string) bool {
	return f.allows(func(e entry) bool { return f.names(e, name) })
}

// MatchPort reports whether the filter lets one port of a NIC through. Ports count from 1.
func (f NameFilter) MatchPort(name string, port int) bool {
	return f.allows(func(e entry) bool { return f.names(e, name) && (e.port == 0 || e.port == port) })
}

// Entries returns each entry of the list as a filter that lets through only what the entry names.
func (f NameFilter) Entries() []NameFilter {
	all := make([]NameFilter, len(f.entries))
	for i, e := range f.entries {
		all[i] = NameFilter{text: e.name, exact: f.exact, entries: []entry{e}}
		if e.port != 0 {
			all[i].text += fmt.Sprint(":", e.port)
		}
	}
	return all
}

func (f NameFilter) allows(listed func(entry) bool) bool {
	return f.IsZero() || slices.ContainsFunc(f.entries, listed) != f.exclude
}

func (f NameFilter) names(e entry, name string) bool {
	return name == e.name || !f.exact && strings.HasPrefix(name, e.name)
}
