package hostdev

import (
	"regexp"
	"strings"
)

// What shareLoops adds. Each `if` has its `else`, so that a statement stays one statement.
const (
	beforeLoop = " if (::multipeer::host::detail::Loop __multipeer_loop; false) {} else "
	beforeBody = " if (!__multipeer_loop.next()) {} else "
	beforeGoto = " for (::multipeer::host::detail::Loop::pass();;) "
)

var (
	lineMarker = regexp.MustCompile(`^# \d+ "`)
	// libraryMarker matches the line markers of system headers and of multipeer's, whose waits yield by themselves.
	libraryMarker = regexp.MustCompile(`^# \d+ "(include/multipeer/|.*"( \d)* 3)`)
)

// isOwn tells whether the text after a token or a preprocessor's line is the program's own.
func isOwn(piece string, before bool) bool {
	if piece[0] != '#' || !lineMarker.MatchString(piece) {
		return before
	}
	return !libraryMarker.MatchString(piece)
}

// shareLoops makes each loop of a preprocessed program give the block's other threads a turn now and then. Nothing
// else would end a spin on a word that one of them is yet to set.
func shareLoops(text string) string {
	// A bracket is open, or the file itself.
	type bracket struct {
		head bool // whether it is the head of a loop, whose body follows
		dos  int  // the do statements in it that lack their while
	}
	var (
		out      strings.Builder
		copied   int // how much of text is in out
		previous string
		end      int // of the previous token, and so before any pragma of this one
		own      = true
		head     bool
		open     = []bracket{{}}
	)
	insert := func(at int, code string) {
		out.WriteString(text[copied:at])
		out.WriteString(code)
		copied = at
	}
	for rest := text; rest != ""; {
		token, after := nextToken(rest)
		own = isOwn(rest[:len(rest)-len(after)], own)
		if rest = after; token == "" {
			continue
		}
		inner, next := &open[len(open)-1], len(text)-len(rest)
		switch {
		case token == "(" || token == "{":
			open, head = append(open, bracket{head: head}), false
		case (token == ")" || token == "}") && len(open) > 1:
			if inner.head {
				insert(next, beforeBody)
			}
			open = open[:len(open)-1]
		case token == "do":
			inner.dos++
			if own {
				insert(end, beforeLoop)
				insert(next, beforeBody)
			}
		case token == "while" && inner.dos > 0 && (previous == ";" || previous == "}"):
			inner.dos--
		case !own:
		case token == "while", token == "for":
			insert(end, beforeLoop)
			head = true
		case token == "goto" && previous != "asm" && previous != "volatile":
			insert(end, beforeGoto)
		}
		previous, end = token, next
	}
	insert(len(text), "")
	return out.String()
}
