// Package ui writes for people: lines, aligned tables and a progress bar. Colour and the bar appear
// only on a terminal, and no text, wherever it came from, can carry a control sequence to one.
package ui

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"github.com/charmbracelet/x/ansi"
	"golang.org/x/term"

	"github.com/multipeer/multipeer/internal/env"
	"github.com/multipeer/multipeer/internal/errmsg"
)

// Style is what a piece of text means; the Printer decides how that looks.
type Style string

// The styles, as their terminal attributes.
const (
	Plain Style = ""
	Bold  Style = "1"
	Dim   Style = "2"
	Bad   Style = "31"
	Good  Style = "32"
	Warn  Style = "33"
)

// Text is a string with a style.
type Text struct {
	Style  Style
	String string
}

// Text gives s this style.
func (style Style) Text(s string) Text { return Text{style, s} }

// Printer writes to one stream. It is safe for concurrent use.
type Printer struct {
	columns int // the terminal's width; 0 if the stream is not a terminal
	color   bool

	mu  sync.Mutex
	w   io.Writer
	bar bool // a progress bar stands on the current line
	err error
}

// New returns a Printer for w. It uses colour if w is a terminal and NO_COLOR is unset or empty.
// A terminal that a launcher may have made counts as none.
func New(w io.Writer) *Printer {
	p := &Printer{w: w}
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" && !env.OutputRelayed() {
		p.color = os.Getenv("NO_COLOR") == ""
		if p.columns, _, _ = term.GetSize(int(f.Fd())); p.columns <= 0 {
			p.columns = 80
		}
	}
	return p
}

// Linef prints one line. Control characters in it, newlines included, are shown as escapes.
func (p *Printer) Linef(style Style, format string, args ...any) {
	p.write(p.paint(style, errmsg.Printable(fmt.Sprintf(format, args...)))+"\n", false)
}

// Blank prints an empty line.
func (p *Printer) Blank() { p.write("\n", false) }

// Err returns the first error that writing met.
func (p *Printer) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

// Progress draws a bar in place of the previous one; a fraction of 1 or more, or any other output
// of this Printer, removes it. Off a terminal it does nothing.
func (p *Printer) Progress(label string, fraction float64) {
	const cells = 24
	switch {
	case p.columns == 0:
	case fraction >= 1:
		p.write("", false)
	default:
		done := int(max(fraction, 0) * cells)
		line := fmt.Sprintf("[%-*s] %3.0f%% %s", cells, strings.Repeat("=", done), 100*fraction, errmsg.Printable(label))
		// A line that wraps could not be erased again.
		p.write(ansi.Truncate(line, p.columns-1, ""), true)
	}
}

func (p *Printer) write(s string, bar bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.bar {
		s = "\r" + ansi.EraseLineRight + s
	}
	p.bar = bar
	if _, err := io.WriteString(p.w, s); p.err == nil {
		p.err = err
	}
}

func (p *Printer) paint(style Style, s string) string {
	if !p.color || style == Plain || s == "" {
		return s
	}
	return "\x1b[" + string(style) + "m" + s + "\x1b[0m"
}

// Count writes a number of things, as "1 host" or "2 hosts".
func Count(n int, thing string) string {
	if n != 1 {
		thing += "s"
	}
	return fmt.Sprint(n, " ", thing)
}
