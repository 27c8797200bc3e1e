// Package everyday_test checks that everyday CUDA gives a GPU's results on the host device, and that crashes are named.
package everyday_test

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/binary"
	"flag"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/testkit/devicetest"
	"github.com/multipeer/multipeer/internal/testkit/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var record = flag.String("record", "", "write the GPU's results to this file, to replace testdata/gpu.txt")

var (
	//go:embed testdata/everyday.cuh
	source string
	//go:embed testdata/gpu.txt
	recorded string
)

const (
	threads        = 1024
	mostRows       = 200 // of one kernel
	recordedValues = 8   // of a row that allows an error; of the others, a checksum of all is recorded
)

// A row mirrors Row in everyday.cuh.
type row struct {
	Text               [112]byte
	Relative, Absolute float64
	Values             [threads]uint64
}

type result struct {
	name string
	*row
}

func (r *row) exact() bool { return r.Relative == 0 && r.Absolute == 0 }

func (r *row) agrees(thread int, gpu uint64) bool {
	got, want := math.Float64frombits(r.Values[thread]), math.Float64frombits(gpu)
	return r.Values[thread] == gpu || !r.exact() && math.Abs(got-want) <= r.Absolute+r.Relative*math.Abs(want)
}

// summary is what is recorded of a row.
func (r *row) summary() string {
	if r.exact() {
		return fmt.Sprintf("%08x", crc32.ChecksumIEEE(fmt.Append(nil, r.Values)))
	}
	var values []string
	for _, v := range r.Values[:recordedValues] {
		values = append(values, fmt.Sprint(math.Float64frombits(v)))
	}
	return strings.Join(values, " ")
}

func run(t *testing.T, dev *device.Device, seed uint64) (results []result) {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	module, err := dev.Compile(ctx, device.Source{Name: "everyday.cuh", Text: source})
	require.NoError(t, err)
	stream, err := dev.NewStream()
	require.NoError(t, err)
	seeds, err := dev.AllocHost(8 * threads)
	require.NoError(t, err)
	random := rand.NewPCG(seed, 0)
	for i := range threads {
		binary.LittleEndian.PutUint64(seeds.Bytes()[8*i:], random.Uint64())
	}
	size := binary.Size(row{})
	for name := range strings.FieldsSeq("integers rounding maths fp16 bfloat16 fp8 atomics warps groups waits") {
		shape := device.LaunchConfig{Grid: device.Dim3{X: 4}, Block: device.Dim3{X: 256}, SharedMemory: 2048}
		if name == "warps" {
			shape.Grid, shape.Block = device.Dim3{X: 3, Y: 4}, device.Dim3{X: 5, Y: 7, Z: 2}
		}
		kernel, err := module.Kernel(name)
		require.NoError(t, err)
		out, err := dev.AllocHost(mostRows * size)
		require.NoError(t, err)
		require.NoError(t, stream.LaunchWith(kernel, shape, out, seeds))
		require.NoError(t, stream.Sync(ctx))
		for rest := out.Bytes(); rest[0] != 0; rest = rest[size:] {
			r := new(row)
			_, err := binary.Decode(rest, binary.LittleEndian, r)
			require.NoError(t, err)
			results = append(results, result{name + ": " + string(bytes.Trim(r.Text[:], "\x00")), r})
		}
	}
	return results
}

func TestTheHostAgreesWithTheGPU(t *testing.T) {
	gpu := devicetest.GPU(t)
	host, err := device.Open(device.Options{Kind: device.Host})
	require.NoError(t, err)
	defer func() { assert.NoError(t, host.Close()) }()
	for seed := range uint64(8) {
		want, got := run(t, gpu, seed), run(t, host, seed)
		if seed == 0 && *record != "" {
			var text []byte
			for _, r := range want {
				text = fmt.Appendf(text, "%s\t%s\n", r.name, r.summary())
			}
			require.NoError(t, os.WriteFile(*record, text, 0o600))
		}
		require.Len(t, got, len(want))
		for i, r := range got {
			for thread, value := range want[i].Values {
				if !r.agrees(thread, value) {
					t.Errorf("%s is %#x, but %#x on the GPU (seed %d, thread %d)", r.name, r.Values[thread], value, seed, thread)
					break
				}
			}
		}
	}
}

// The results are those of an H200. After a change to the kernels, record them again with -record.
func TestTheHostAgreesWithRecordedResults(t *testing.T) {
	testenv.FullRunOnly(t)
	t.Parallel()
	got, lines := run(t, devicetest.Host(t), 0), strings.Split(strings.TrimSpace(recorded), "\n")
	require.Len(t, got, len(lines), "record the results again, on a GPU")
	for i, r := range got {
		_, want, _ := strings.Cut(lines[i], "\t")
		if r.exact() {
			assert.Equal(t, want, r.summary(), r.name)
			continue
		}
		for thread, text := range strings.Fields(want) {
			value, err := strconv.ParseFloat(text, 64)
			require.NoError(t, err)
			assert.True(t, r.agrees(thread, math.Float64bits(value)), "%s is %s, but %s on the GPU", r.name, r.summary(), want)
		}
	}
}
