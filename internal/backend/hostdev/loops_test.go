package hostdev

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// In these, < stands for beforeLoop, > for beforeBody and ^ for beforeGoto.
var loopCases = []string{
	`{< while (f(a))>; if (b)< for (;;)> {} else^ goto out; }`,
	`{< do>< while (a)>; while (b);< while (c)>; }`,
	`{< do>< do> {< while (a)> {} } while (b); while (c); }`,
	`{< for (auto f = [] {< while (a)>; };;)> g("for (", ')'); }`,
	"{ a;<\n#pragma GCC unroll 4\nfor (;;)> asm goto(\"\"); }",
	"# 1 \"/usr/include/a.h\" 1 3 4\n{ do {} while (a); for (;;);\n# 7 \"k.cu\" 2\n f();< while (b)>; }",
	"# 1 \"include/multipeer/peer.cuh\" 1\n{ while (a); }\n# 1 \"include/own.h\" 1\n{< while (a)>; }",
}

var withoutMarks = strings.NewReplacer("<", "", ">", "", "^", "")

func TestShareLoops(t *testing.T) {
	marks := strings.NewReplacer(beforeLoop, "<", beforeBody, ">", beforeGoto, "^")
	for _, want := range loopCases {
		assert.Equal(t, want, marks.Replace(shareLoops(withoutMarks.Replace(want))))
	}
}

func FuzzShareLoops(f *testing.F) {
	for _, source := range loopCases {
		f.Add(withoutMarks.Replace(source))
	}
	additions := strings.NewReplacer(beforeLoop, "", beforeBody, "", beforeGoto, "")
	f.Fuzz(func(t *testing.T, text string) {
		if !strings.Contains(text, "multipeer::") && !strings.Contains(text, "__multipeer") {
			assert.Equal(t, text, additions.Replace(shareLoops(text)))
		}
	})
}
