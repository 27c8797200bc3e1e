package topology

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const (
	// maxHeaders is how many lines are tried as the header.
	maxHeaders = 256
	// window is how far a header or a legend may stretch, in bytes.
	window = 64 << 10
)

var headerSign = regexp.MustCompile(`^GPU\d+[\s|"*│]*(GPU\d|NIC\d|mlx\d)|CPU\s+Affinity`)

// findTable returns the first table from an offset on, with its header read and its first row next.
// A bug report can hold lines that only look like a header, and the matrix of nvidia-smi topo -p2p.
func findTable(text string, offset int) (*table, error) {
	likeliest := errNoMatrix
	line, tried := lineAt(text, offset), 0
	for current := range strings.Lines(text[offset:]) {
		at := gpuName.FindStringIndex(current)
		if at != nil && headerSign.MatchString(current[at[0]:min(len(current), at[0]+window)]) {
			start := offset + at[0]
			end := min(len(text), start+window)
			t := &table{words: words{rest: text[start:end], line: line}, headerLine: line}
			err := t.readHeader()
			if err == nil {
				t.rest = text[end-len(t.rest):]
				return t, nil
			}
			if t.extras > 0 || errors.Is(likeliest, errNoMatrix) { // only a true header has affinities
				likeliest = err
			}
			if tried++; tried == maxHeaders {
				break
			}
		}
		offset, line = offset+len(current), line+1
	}
	return nil, likeliest
}

func (t *table) readHeader() error {
	if err := t.readNames(); err != nil {
		return err
	}
	for skipped := 0; skipped < maxFiller && !t.isName(t.peek().text); skipped++ {
		if w := t.next().text; w == "Affinity" || w == "ID" {
			t.extras++
		}
	}
	if t.peek().text != t.names[0] {
		return t.missingRow(0)
	}
	// Prose can get this far, but its first row does not begin with paths.
	ahead := t.words
	label := ahead.next()
	for range min(len(t.names), 2) {
		w := ahead.next().text
		switch _, ok := parseCell(w); {
		case ok:
		case slices.Contains([]string{"OK", "NS", "CNS", "GNS", "TNS", "DR", "U"}, w):
			return fmt.Errorf("line %d: this is the matrix of nvidia-smi topo -p2p; want that of nvidia-smi topo -m", t.headerLine)
		case t.extras > 0:
			return fmt.Errorf("line %d: row %s is cut short or damaged: it has %.50q where a path belongs", label.line, label.text, w)
		default:
			return errNoMatrix
		}
	}
	return nil
}

// readNames reads the devices' columns, up to CPU Affinity or the first row.
func (t *table) readNames() error {
	onFirstLine := 0
	for w := t.peek(); w.text != "" && w.text != "CPU" && (t.names == nil || w.text != t.names[0]); w = t.peek() {
		if len(t.names) > maxGPUs+maxNICs {
			break
		}
		if t.names = append(t.names, t.next().text); w.line == t.headerLine {
			onFirstLine++
		}
	}
	if t.peek().text != "CPU" { // with no last column to end it, a header is not taken to wrap
		t.names = t.names[:onFirstLine]
	}
	switch {
	case len(t.names) == 0:
		return errNoMatrix
	case len(t.names) > maxGPUs+maxNICs:
		return t.tooLarge()
	}
	return nil
}

func (t *table) tooLarge() error {
	return fmt.Errorf("line %d: more than the limit of %d GPUs and %d NICs", t.headerLine, maxGPUs, maxNICs)
}

func (t *table) isName(text string) bool { return slices.Contains(t.names, text) }

func (t *table) missingRow(i int) error {
	return fmt.Errorf("row %.50s is missing from the matrix that starts on line %d; paste the whole output of nvidia-smi topo -m", t.names[i], t.headerLine)
}

// splitGluedNames separates NIC names of no known pattern that ran together in the header, by looking
// for the rows that they label.
func (t *table) splitGluedNames() {
	for i := 0; i < len(t.names) && len(t.names) < maxGPUs+maxNICs; i++ {
		name := t.names[i]
		if isGPU(name) || len(name) <= tabWidth {
			continue
		}
		if label := t.labelThatStarts(name); label != "" && label != name {
			t.names = slices.Replace(t.names, i, i+1, label, name[len(label):])
		}
	}
}

const tabWidth = 8

// labelThatStarts returns the longest first word of a following line with which name starts.
func (t *table) labelThatStarts(name string) (label string) {
	lines := 0
	for line := range strings.Lines(t.rest) {
		if lines++; lines > 2*(maxGPUs+maxNICs) {
			break
		}
		line = strings.TrimLeftFunc(line[:min(len(line), 2*len(name)+tabWidth)], isSeparator)
		if end := strings.IndexFunc(line, isSeparator); end >= max(len(label), tabWidth-1) && strings.HasPrefix(name, line[:end]) {
			label = line[:end]
		}
	}
	return label
}
