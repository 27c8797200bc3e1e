package topology

import (
	"encoding/xml"
	"errors"
	"fmt"
	"io"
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

// findXMLRoot returns the offset of the first <system> outside a comment, or -1.
func findXMLRoot(text string) int {
	for at := 0; ; at++ {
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

// readElements reads the element that starts at the given offset, and returns the text after it.
func readElements(text string, at int) (root *element, rest string, err error) {
	decoder, linesBefore := xml.NewDecoder(strings.NewReader(text[at:])), lineAt(text, at)-1
	var open []*element
	for count := 0; ; {
		token, err := decoder.Token()
		line, _ := decoder.InputPos()
		line += linesBefore
		if err != nil {
			return nil, "", explainXML(err, line, open)
		}
		switch token := token.(type) {
		case xml.StartElement:
			if len(open) == maxDepth {
				return nil, "", fmt.Errorf("line %d: nested deeper than the limit of %d levels", line, maxDepth)
			}
			if count++; count > maxElements {
				return nil, "", fmt.Errorf("line %d: more than the limit of %d elements", line, maxElements)
			}
			e := &element{name: token.Name.Local, line: line, attrs: token.Attr}
			if len(open) > 0 {
				parent := open[len(open)-1]
				parent.children = append(parent.children, e)
			}
			open = append(open, e)
		case xml.EndElement:
			if len(open) == 1 {
				return open[0], text[at+int(decoder.InputOffset()):], nil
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
