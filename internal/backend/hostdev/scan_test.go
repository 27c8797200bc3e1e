package hostdev

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func marked(source string) string {
	return strings.NewReplacer("__global__", globalMarker, "__shared__", sharedMarker).Replace(source)
}

var scanCases = map[string]string{
	`extern "C" __global__ void a(int x) { if (x) { f(x); } }`:                                                     "::a",
	"extern \"C\"\n# 3 \"{x.cu\"\nvoid __attribute__((aligned(4))) __global__ a(void (*f)(int)) {}":                "::a",
	`extern "C" [[deprecated("no(")]] __global__ void a() {}`:                                                      "::a",
	`extern "C" { __global__ void a() {} void b() {} __global__ void c() {} } __global__ void d() {}`:              "::a ::c",
	`extern "C" { extern "C++" { template <class T> __global__ void a(T) {} } }`:                                   "",
	`extern "C" __global__ void declared(); extern "C" __global__ void declared() {}`:                              "::declared",
	`namespace n::m { namespace { extern "C" __global__ void a() {} } } extern "C" __global__ void b() {}`:         "::n::m::a ::b",
	`namespace n __attribute__((visibility("default"))) { extern "C" __global__ void a() {} }`:                     "::n::a",
	`namespace n { char c = '}', *s = "\"}", *r = R"x(")}")x"; int i = 1'000; extern "C" __global__ void a() {} }`: "::n::a",
}

func TestFindKernels(t *testing.T) {
	for source, want := range scanCases {
		assert.Equal(t, want, strings.Join(findKernels(marked(source)), " "), source)
	}
}

func TestSharedMemoryIsRewritten(t *testing.T) {
	const kernel = `extern "C" __global__ void k() {}`
	for source, want := range map[string]string{
		"extern __shared__ float a[];":                    "thread_local float (&a)[] =",
		"__shared__ extern unsigned char b [ ] ;":         "thread_local unsigned char (&b)[] =",
		"extern __shared__ float rows[][33];":             "float (&rows)[][33] =",
		"__shared__ alignas(2 * sizeof(T)) T e[f(1)];":    "alignas(2 * sizeof(T)) thread_local T e[f(1)];",
		"extern int x; __shared__ int c[4];":              "extern int x; thread_local int c[4];",
		"extern\n# 1 \"f\"\n__shared__ volatile int d[];": "volatile int (&d)[] =",
	} {
		text, err := export(marked(source + kernel))
		require.NoError(t, err)
		assert.Contains(t, strings.Join(strings.Fields(text), " "), want)
	}
}

func FuzzFindKernels(f *testing.F) {
	for source := range scanCases {
		f.Add(marked(source))
	}
	f.Fuzz(func(t *testing.T, text string) {
		assert.LessOrEqual(t, len(findKernels(text)), strings.Count(text, globalMarker))
	})
}
