package topology

import (
	"regexp"
	"strings"
	"unicode"
)

// A word is a cell of nvidia-smi's matrix, or anything else between separators.
type word struct {
	text string
	line int
}

// words cuts text into words on demand. Columns are never trusted: pasting turns tabs into spaces,
// drops empty cells, wraps lines and adds the bars of Markdown.
type words struct {
	rest    string // of the current line and all after it
	line    int
	pending []word
}

var (
	// styleRemains is what is left of the header's underline once the escape character is lost or spelled out.
	styleRemains = regexp.MustCompile(`(\^\[|\\033|\\x1[bB]|\\u001[bB]|\\e|ESC|#033|[\x{FFFD}\x{241B}\x{2190}])?\[[0-9;]{0,8}m`)
	// A name that fills its column runs into the next one when tabs are lost.
	gluedName  = regexp.MustCompile(`GPU\d+|NIC\d+|mlx\d_(bond_)?\d+|CPU$`)
	gluedCells = regexp.MustCompile(`NV\d+|PIX|PXB|PHB|NODE|SYS|SOC`)
)

// maxWord is longer than a whole header with all its names glued together.
const maxWord = 8 << 10

func isSeparator(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune("|\"*`│", r) }

// peek returns the next word, whose text is "" at the end.
func (w *words) peek() word {
	for len(w.pending) == 0 {
		rest := strings.TrimLeftFunc(w.rest, isSeparator)
		w.line += strings.Count(w.rest[:len(w.rest)-len(rest)], "\n")
		if w.rest = rest; rest == "" {
			return word{line: w.line}
		}
		rest = rest[:min(len(rest), maxWord)]
		if end := strings.IndexFunc(rest, isSeparator); end >= 0 {
			rest = rest[:end]
		}
		w.rest = w.rest[len(rest):]
		for _, text := range unglue(styleRemains.ReplaceAllString(rest, "")) {
			w.pending = append(w.pending, word{text, w.line})
		}
	}
	return w.pending[0]
}

func (w *words) next() word {
	next := w.peek()
	if next.text != "" {
		w.pending = w.pending[1:]
	}
	return next
}

// unglue splits a text that is nothing but names, or nothing but cells.
func unglue(text string) []string {
	if strings.Trim(text, "-:>─") == "" { // a rule, or a mark of quotation
		return nil
	}
	for _, pattern := range []*regexp.Regexp{gluedName, gluedCells} {
		if parts := pattern.FindAllString(text, -1); strings.Join(parts, "") == text {
			return parts
		}
	}
	return []string{text}
}

// parseCell reads a cell of the matrix in today's words.
func parseCell(text string) (Path, bool) {
	path := Path(strings.ToUpper(text))
	switch {
	case path == "SOC":
		path = PathSys
	case path.NVLinks() > 0:
		path = nvlinkPath(path.NVLinks())
	}
	return path, path.known()
}
