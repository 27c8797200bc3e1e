package kernels_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNVSHMEMOrdersPutsToAMappedPE(t *testing.T) {
	headers := t.TempDir() // Go's test cache notices a change only to files that the test reads.
	require.NoError(t, os.CopyFS(headers, os.DirFS("../../compat/nvshmem/include")))
	const fence = "inline void fence() {"
	run := buildProgram(t, "nvshmem_order.cc", &mutation{"primitives_host.cuh", fence, fence + " __tsan_release(&fences);"},
		sanitizer, "-DMULTIPEER_HOST_DEVICE", "-I", headers)

	for _, way := range []string{"fence", "quiet", "set", "add"} {
		output, err := run(way)
		require.NoError(t, err, "%s: %s", way, output)
	}
	output, _ := run("unordered")
	assert.Contains(t, output, "ThreadSanitizer: data race")
}
