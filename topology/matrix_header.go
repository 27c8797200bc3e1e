package topology

import (
	"fmt"
	"slices"
	"strings"
)

// findTable returns a table whose header is read, and whose first row comes next. A bug report can
// hold lines that only look like a header, and the like matrix of nvidia-smi topo -p2p.
func findTable(text string, line int) (*table, error) {
	var firstErr error
	for tried := 0; text != "" && tried < maxHeaders; line++ {
		current, after, _ := strings.Cut(text, "\n")
		if at := gpuName.FindStringIndex(current); at != nil && headerSign.MatchString(current[at[0]:]) {
			tried++
			t := &table{words: words{rest: text[at[0]:], line: line}, headerLine: line}
			err := t.readHeader()
			if err == nil {
				return t, nil
			}
			if firstErr == nil || t.extras > 0 {
				firstErr = err
			}
			if t.extras > 0 {
				break // "CPU Affinity" leaves no doubt that this was the header
			}
		}
		text = after
	}
	if firstErr == nil {
		firstErr = errNoMatrix
	}
	return nil, firstErr
}

func (t *table) readHeader() error {
	onFirstLine := 0
	for w := t.peek(); w.text != "" && w.text != "CPU" && (t.names == nil || w.text != t.names[0]); w = t.peek() {
		if len(t.names) == maxGPUs+maxNICs {
			if w.line > t.headerLine {
				break
			}
			return fmt.Errorf("line %d: more than the limit of %d GPUs and %d NICs", t.headerLine, maxGPUs, maxNICs)
		}
		if t.names = append(t.names, t.next().text); w.line == t.headerLine {
			onFirstLine++
		}
	}
	if t.peek().text != "CPU" { // with no last column to end it, a header is not taken to wrap
		t.names = t.names[:onFirstLine]
	}
	if len(t.names) == 0 {
		return errNoMatrix
	}
	for range maxFiller {
		if w := t.peek().text; w == t.names[0] || t.isName(w) {
			break
		} else if w == "Affinity" || w == "ID" {
			t.extras++
		}
		t.next()
	}
	if t.peek().text != t.names[0] {
		return t.missingRow(0)
	}
	ahead := t.words
	ahead.pending = slices.Clone(t.pending)
	for range 3 { // the label, the diagonal and the first real cell
		if w := ahead.next().text; t.extras == 0 && slices.Contains([]string{"OK", "NS", "CNS", "GNS", "TNS", "DR", "U"}, w) {
			return fmt.Errorf("line %d: this is the matrix of nvidia-smi topo -p2p; want that of nvidia-smi topo -m", t.headerLine)
		}
	}
	ahead = t.words
	ahead.next()
	if _, ok := parseCell(ahead.peek().text); !ok && t.extras == 0 {
		return errNoMatrix
	}
	return nil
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
