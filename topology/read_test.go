package topology

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func sample(tb testing.TB, name string) string {
	tb.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(tb, err)
	return string(data)
}

func utf16Of(text string) string {
	data, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(text)))
	return string(data)
}

func read(text string) (*Machine, error) { return ReadMachine(strings.NewReader(text), Settings{}) }

func mustRead(t *testing.T, text string) *Machine {
	t.Helper()
	m, err := read(text)
	require.NoError(t, err, text)
	return m
}

// chosen lists the GPUs' NICs, with - for none.
func chosen(m *Machine) string {
	names := make([]string, len(m.GPUs))
	for i, gpu := range m.GPUs {
		if names[i] = "-"; gpu.NIC != "" {
			names[i] = portName(gpu.NIC, gpu.NICPort)
		}
	}
	return strings.Join(names, " ")
}

func replace(text, pattern, with string) string {
	return regexp.MustCompile(pattern).ReplaceAllString(text, with)
}

func TestNICSettings(t *testing.T) {
	for _, c := range []struct{ filter, nicMap, want, warning string }{
		{want: "mlx5_0 mlx5_1 mlx5_2 mlx5_2"},
		{filter: "^mlx5_2", want: "mlx5_0 mlx5_1 mlx5_0 mlx5_1"},
		{filter: "=mlx5_1:1", want: "mlx5_1 mlx5_1 mlx5_1 mlx5_1"},
		{filter: "=mlx5", want: "- - - -", warning: "leaves no NIC"},
		{filter: "^mlxl5_2,mlx5_0:2,eth", want: "mlx5_0 mlx5_1 mlx5_2 mlx5_2", warning: `names "mlxl5_2,mlx5_0:2", which matches no NIC`},
		{nicMap: "1=mlx5_0", want: "mlx5_1 mlx5_0 mlx5_2 mlx5_2"},
		{nicMap: "00000000:8A:00.0=mlx5_1:1, 14:00.0 = mlx5_2", want: "mlx5_2 mlx5_0 mlx5_1 mlx5_2"},
		{nicMap: "7=mlx5_0", want: "mlx5_0 mlx5_1 mlx5_2 mlx5_2", warning: `GPU "7", which is not here`},
	} {
		m, err := ReadMachine(strings.NewReader(sample(t, "bridged.xml")), Settings{NICFilter: c.filter, NICMap: c.nicMap})
		require.NoError(t, err)
		assert.Equal(t, c.want, chosen(m), c)
		assert.Contains(t, strings.Join(m.Warnings, "\n"), c.warning)
		assert.Equal(t, c.warning == "", len(m.Warnings) == 0)
	}
	for nicMap, want := range map[string]string{
		"0=mlx5_9": "which is not here", "0=mlx5_0:2": "which is not here", "0=eth0": "a socket interface",
		"0=mlx5_2": "left out by the NIC filter", "0=mlx5_0,14:00.0=mlx5_1": "twice",
	} {
		_, err := ReadMachine(strings.NewReader(sample(t, "bridged.xml")), Settings{NICFilter: "^mlx5_2", NICMap: nicMap})
		assert.ErrorContains(t, err, want)
	}
}

func TestASlowNICLosesOnlyWithinItsDistance(t *testing.T) {
	slow := replace(sample(t, "bridged.xml"), `(mlx5_[02]" dev="." speed=)"200000"`, `$1"25000"`)
	assert.Equal(t, "mlx5_1 mlx5_1 mlx5_2 mlx5_2", chosen(mustRead(t, slow)))
}

type endless struct{ read int }

func (e *endless) Read(p []byte) (int, error) {
	e.read += len(p)
	return copy(p, strings.Repeat(" ", len(p))), nil
}

func TestEndlessInputIsRefused(t *testing.T) {
	for _, parse := range []func(io.Reader) error{
		func(r io.Reader) error { _, err := ReadMachine(r, Settings{}); return err },
		func(r io.Reader) error { _, _, err := ReadFacts(r); return err },
	} {
		var r endless
		require.ErrorContains(t, parse(&r), "16 MiB")
		assert.LessOrEqual(t, r.read, 16<<20+1)
	}
}

// TestPublicFiles reads files as their authors saved them, where a copy lies beside the repository.
func TestPublicFiles(t *testing.T) {
	const dir = "../../shared/topologies"
	if _, err := os.Stat(dir); err != nil {
		t.Skip("no public files in", dir)
	}
	const pairs = "0000:10:1b.0 0000:10:1b.0 0000:20:1b.0 0000:20:1b.0 0000:90:1b.0 0000:90:1b.0 0000:a0:1b.0 0000:a0:1b.0"
	for name, want := range map[string]struct {
		lastRow, chosen string
		nics            int
		warning         string
	}{
		"pcie-2gpu-2nic-phb.txt":          {"[PHB X]", "mlx5_0 mlx5_1", 2, ""},
		"pcie-4gpu-4nic-node-sys.txt":     {"[SYS SYS NODE X]", "mlx5_0 mlx5_1 mlx5_2 mlx5_3", 4, ""},
		"pcie-7gpu-soc-ansi-old.txt":      {"[SYS SYS SYS SYS PHB PHB X]", "- - - - - - -", 0, ""},
		"vm-4gpu-all-soc-old.txt":         {"[SYS SYS SYS X]", "- - - -", 0, ""},
		"v100-cube-mesh-2nic-numa.txt":    {"[NV2 SYS SYS SYS NV1 NV2 NV1 X]", "mlx5_0 mlx5_0 mlx5_0 mlx5_0 mlx5_1 mlx5_1 mlx5_1 mlx5_1", 2, ""},
		"v100-cube-mesh-mlx5-nonuma.txt":  {"[SYS SYS SYS NV1 NV2 NV1 NV2 X]", "mlx5_0" + strings.Repeat(" mlx5_0", 7), 1, ""},
		"dump-pcie-8gpu.xml":              {"[SYS SYS SYS SYS PIX PIX PIX X]", "mlx5_0" + strings.Repeat(" mlx5_0", 7), 1, ""},
		"dump-a100-pcie-nvlink-pairs.xml": {"[SYS SYS NV12 X]", "- - - -", 1, ""},
		"dump-b200-vm-nvswitch.xml":       {"[" + strings.Repeat("NV18 ", 7) + "X]", "mlx5_5 mlx5_6 mlx5_7 mlx5_8 mlx5_9 mlx5_10 mlx5_11 mlx5_12", 13, ""},
		"azure-ncv4-a100-pcie.xml":        {"[SYS SYS SYS X]", "- - - -", 1, "point at the GPU itself"},
		"azure-ndv5-h100.xml":             {"[SYS SYS SYS SYS PHB PHB PHB X]", replace("1 2 3 4 5 6 7 8", `\d`, "010$0:00:00.0"), 8, "hint file"},
		"aws-p4d-a100.xml":                {"[SYS SYS SYS SYS PHB PHB PIX X]", pairs, 4, "hint file"},
		"aws-p5-h100.xml":                 {"", "", 0, "lists no GPU"},
	} {
		t.Run(name, func(t *testing.T) {
			data, err := os.ReadFile(filepath.Join(dir, name))
			require.NoError(t, err)
			m, lastRow := mustRead(t, string(data)), ""
			for _, row := range m.Links {
				lastRow = fmt.Sprint(row)
			}
			assert.Equal(t, want.lastRow, lastRow)
			assert.Equal(t, want.chosen, chosen(m))
			assert.Len(t, m.NICs, want.nics)
			assert.Equal(t, strings.Contains(name, "nvswitch"), m.NVLinkFullMesh)
			assert.Contains(t, strings.Join(m.Warnings, "\n"), want.warning)
			assert.Equal(t, want.warning == "", len(m.Warnings) == 0)
		})
	}
}

func FuzzReadMachine(f *testing.F) {
	for _, text := range []string{sample(f, "eight-gpus.txt"), sample(f, "bridged.xml"), hintFile, twoGPUs} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		m, err := read(text)
		if err != nil {
			return
		}
		require.Len(t, m.Links, len(m.GPUs))
		for a, gpu := range m.GPUs {
			require.Len(t, m.NICPaths[a], len(m.NICs))
			require.Equal(t, gpu.NIC != "", m.NICOf(gpu) >= 0)
			for b, path := range m.Links[a] {
				require.True(t, path.known() && path == m.Links[b][a] && (a == b) == (path == PathSelf), "%d, %d: %q", a, b, path)
			}
		}
	})
}
