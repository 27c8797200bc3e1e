package topology

import (
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

// An element is a node of NCCL's XML, which has no text.
type element struct {
	name     string
	line     int
	attrs    []xml.Attr
	children []*element
}

func (e *element) attr(name string) string {
	for _, a := range e.attrs {
		if a.Name.Local == name {
			return strings.TrimSpace(a.Value)
		}
	}
	return ""
}

func (e *element) hasClass(prefixes ...string) bool {
	class := strings.ToLower(e.attr("class"))
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(class, prefix) })
}

func (e *element) child(name string) *element {
	if i := slices.IndexFunc(e.children, func(c *element) bool { return c.name == name }); i >= 0 {
		return e.children[i]
	}
	return nil
}

// A system is a <system> tag, which may start a topology or be only a word of the text around one.
type system struct {
	at       int  // its offset, or -1 if there is none
	evidence int  // 0 where nothing but the tag speaks for XML
	another  bool // the text holds a second topology
}

var deviceTag = regexp.MustCompile(`<(cpu|pci|gpu|nic)\s+\w+\s*=`)

// findSystem returns the first <system> of those that look most like a topology. They never nest, so
// each is judged by the text up to the next.
func findSystem(text string) system {
	const isClosed, hasDevices = 1, 2
	best, topologies := system{at: -1}, 0
	for at := nextSystemTag(text, 0); at >= 0; {
		next, body, evidence := nextSystemTag(text, at+1), text[at:], 0
		if next >= 0 {
			body = text[at:next]
		}
		body, _, closed := strings.Cut(body, "</system")
		if closed {
			evidence += isClosed
		}
		if devices := len(deviceTag.FindAllStringIndex(body, 2)); devices > 0 {
			evidence += hasDevices
			if closed || devices > 1 { // prose may quote one
				topologies++
			}
		}
		if best.at < 0 || evidence > best.evidence {
			best = system{at: at, evidence: evidence}
		}
		at = next
	}
	best.another = topologies > 1
	return best
}

// nextSystemTag returns the offset of the first <system> outside a comment from at on, or -1.
func nextSystemTag(text string, at int) int {
	for ; ; at++ {
		next := strings.IndexByte(text[at:], '<')
		if next < 0 {
			return -1
		}
		at += next
		if rest, ok := strings.CutPrefix(text[at:], "<system"); ok && (rest == "" || strings.ContainsAny(rest[:1], " \t\n>/")) {
			return at
		}
		if strings.HasPrefix(text[at:], "<!--") {
			end := strings.Index(text[at:], "-->")
			if end < 0 {
				return -1
			}
			at += end
		}
	}
}

// readElements reads the element that starts at the given offset.
func readElements(text string, at int) (*element, error) {
	decoder, linesBefore := xml.NewDecoder(strings.NewReader(text[at:])), lineAt(text, at)-1
	var open []*element
	for count := 0; ; {
		token, err := decoder.Token()
		line, _ := decoder.InputPos()
		line += linesBefore
		if err != nil {
			return nil, explainXML(err, line, open)
		}
		switch token := token.(type) {
		case xml.StartElement:
			if len(open) == maxDepth {
				return nil, fmt.Errorf("line %d: nested deeper than the limit of %d levels", line, maxDepth)
			}
			if count++; count > maxElements {
				return nil, fmt.Errorf("line %d: more than the limit of %d elements", line, maxElements)
			}
			e := &element{name: token.Name.Local, line: line, attrs: token.Attr}
			if len(open) > 0 {
				parent := open[len(open)-1]
				parent.children = append(parent.children, e)
			}
			open = append(open, e)
		case xml.EndElement:
			if len(open) == 1 {
				return open[0], nil
			}
			open = open[:len(open)-1]
		}
	}
}

func explainXML(err error, line int, open []*element) error {
	message := err.Error()
	if syntax, ok := errors.AsType[*xml.SyntaxError](err); ok {
		message = syntax.Msg
	}
	if len(open) > 0 && (errors.Is(err, io.EOF) || message == "unexpected EOF") {
		last := open[len(open)-1]
		return fmt.Errorf("line %d: the XML is cut short inside the <%.50s> of line %d", line, last.name, last.line)
	}
	return fmt.Errorf("line %d: not valid XML: %.200s", line, message)
}
