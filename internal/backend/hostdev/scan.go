package hostdev

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// scanVersion is part of the cache's key. Raise it when export changes what it writes.
const scanVersion = 3

// The preprocessor leaves these words where export has work to do.
const (
	globalMarker  = "__multipeer_global__"
	sharedMarker  = "__multipeer_shared__"
	kernelsMarker = "__multipeer_kernels__"

	moduleTemplate = "MULTIPEER_HOST_MODULE(" + moduleSymbol + ", " + kernelsMarker + ")\n"
)

// externShared matches `extern __shared__ T name[];`. Its last groups are the name and any further
// dimensions, and the others are what else stands there.
var externShared = regexp.MustCompile(`(?:extern(\s[^;{}]*?)` + sharedMarker + `|` + sharedMarker + `\s+extern)(\s[^;{}]*?)(\w+)\s*\[\s*\]([^;{}]*);`)

// alignedShared matches `__shared__ alignas(N)`. C++ wants the alignment before `thread_local`.
var alignedShared = regexp.MustCompile(sharedMarker + `\s+(alignas\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))`)

// export turns a preprocessed source into plain C++ that lists its kernels.
func export(text string) (string, error) {
	var entries []string
	for _, name := range findKernels(text) {
		plain := name[strings.LastIndex(name, ":")+1:]
		entries = append(entries, fmt.Sprintf("::multipeer::host::detail::describe<%s>(%q, %[1]s)", name, plain))
	}
	if len(entries) == 0 {
		return "", errors.New(`the source defines no kernel; declare each as extern "C" __global__`)
	}
	text = externShared.ReplaceAllString(shareLoops(text), "thread_local $1 $2 (&$3)[]$4 = ::multipeer::host::detail::DynamicShared{};")
	text = alignedShared.ReplaceAllString(text, "$1 "+sharedMarker)
	return strings.NewReplacer(globalMarker, "", sharedMarker, "thread_local", kernelsMarker, strings.Join(entries, ", ")).Replace(text), nil
}

// A scope is what a pair of braces encloses.
type scope struct {
	prefix  string // of the names in it, as "::a::b::"
	externC bool
}

// findKernels returns the qualified names of the kernels that text defines with C linkage. Those are
// the ones that a GPU also knows by their plain names.
func findKernels(text string) []string {
	var names, head []string // head is the declaration so far
	scopes := []scope{{prefix: "::"}}
	for text != "" {
		var token string
		switch token, text = nextToken(text); token {
		case "":
		case "{":
			inner := scopes[len(scopes)-1]
			if i := slices.Index(head, "extern"); i >= 0 && i+1 < len(head) && head[i+1][0] == '"' {
				inner.externC = head[i+1] == `"C"`
			}
			if i := slices.Index(head, "namespace"); i >= 0 {
				if name, _, _ := strings.Cut(strings.Join(head[i+1:], ""), "__attribute__"); name != "" {
					inner.prefix += name + "::"
				}
			}
			if name := functionName(head); name != "" && inner.externC && slices.Contains(head, globalMarker) {
				names = append(names, inner.prefix+name)
			}
			scopes, head = append(scopes, inner), head[:0]
		case "}":
			scopes, head = scopes[:max(1, len(scopes)-1)], head[:0]
		case ";":
			head = head[:0]
		default:
			head = append(head, token)
		}
	}
	return names
}

// functionName returns the word before a declaration's parameters.
func functionName(head []string) string {
	depth := 0
	for i, token := range head {
		switch token {
		case "(", "[":
			if token == "(" && depth == 0 && i > 0 && head[i-1] != "__attribute__" {
				return head[i-1]
			}
			depth++
		case ")", "]":
			depth--
		}
	}
	return ""
}

// nextToken splits a word, a literal or one mark from text. It returns "" for space and for the
// preprocessor's own lines, the only places where it leaves a '#'.
func nextToken(text string) (token, rest string) {
	n := 1
	switch c := text[0]; {
	case c <= ' ':
		return "", text[1:]
	case c == '#':
		_, rest, _ = strings.Cut(text, "\n")
		return "", rest
	case c == '"' || c == '\'':
		for ; n < len(text) && text[n] != c; n++ {
			if text[n] == '\\' {
				n++
			}
		}
		n = min(n+1, len(text))
	case isWord(c):
		number := c >= '0' && c <= '9'
		for n < len(text) && (isWord(text[n]) || number && text[n] == '\'') {
			n++
		}
		if text[n-1] == 'R' && strings.HasPrefix(text[n:], `"`) { // a raw string
			delimiter, body, _ := strings.Cut(text[n+1:], "(")
			_, rest, _ = strings.Cut(body, ")"+delimiter+`"`)
			return `""`, rest
		}
	}
	return text[:n], text[n:]
}

func isWord(c byte) bool {
	return c == '_' || c == '$' || c >= 0x80 || c >= '0' && c <= '9' || c|0x20 >= 'a' && c|0x20 <= 'z'
}
