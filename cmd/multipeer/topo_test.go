package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const topologySamples = "../../topology/testdata/"

// fieldsOf runs a command that must succeed, and returns the top-level fields of its JSON.
func fieldsOf(t *testing.T, stdin string, args ...string) (fields map[string]json.RawMessage, stderr string) {
	t.Helper()
	got := invoke(t, stdin, append(args, "--json")...)
	require.Equal(t, exitOK, got.status, got.stderr)
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &fields))
	return fields, got.stderr
}

func TestTopoJSON(t *testing.T) {
	fields, _ := fieldsOf(t, "GPU0 GPU1 mlx5_0\nGPU0 X NV12 PHB\nGPU1 NV12 X SOC\nmlx5_0 PHB SOC X\n", "topo", "-")
	assert.JSONEq(t, `[{"index": 0, "nic": "mlx5_0", "numa": -1}, {"index": 1, "nic": "mlx5_0", "numa": -1}]`, string(fields["gpus"]))
	assert.JSONEq(t, `[{"name": "mlx5_0", "numa": -1}]`, string(fields["nics"]))
	assert.JSONEq(t, `[["X", "NV12"], ["NV12", "X"]]`, string(fields["links"]))
	assert.JSONEq(t, `true`, string(fields["nvlink_full_mesh"]))

	fields, stderr := fieldsOf(t, `<system><cpu><pci busid="0000:01:00.0"/></cpu></system>`, "topo", "-")
	assert.Equal(t, "[] [] [] false", fmt.Sprintf("%s %s %s %s", fields["gpus"], fields["nics"], fields["links"], fields["nvlink_full_mesh"]))
	assert.Contains(t, stderr, "warning: the file lists no GPU")

	fields, _ = fieldsOf(t, "", "topo")
	assert.Contains(t, fields, "gpus", "this machine, whatever it is")
}

func TestTopoTablesAndPicture(t *testing.T) {
	t.Setenv("MULTIPEER_IB_HCA", "^mlx5_1")
	svg := filepath.Join(t.TempDir(), "topo.svg")
	got := invoke(t, "", "topo", topologySamples+"bridged.xml", "--svg", svg)
	require.Equal(t, exitOK, got.status, got.stderr)
	assert.Regexp(t, `(?m)^1 +0000:13:00.0 +Gen4 x16 +0 +0-31 +mlx5_0 \(PIX\)$`, got.stdout)
	assert.Regexp(t, `(?m)^GPU3 +SYS +SYS +NV12 +X +SYS +SYS +SYS +PXB$`, got.stdout)
	assert.Regexp(t, `(?m)^mlx5_1 .*left out by the NIC filter`, got.stdout)
	picture, err := os.ReadFile(svg)
	require.NoError(t, err)
	assert.Contains(t, string(picture), ">GPU 3</text>")
}

func TestPlanCommand(t *testing.T) {
	fields, _ := fieldsOf(t, "", "plan", topologySamples+"job.json")
	assert.JSONEq(t, `[["self", "nvl", "nvl", "tcp"], ["nvl", "self", "verbs", "tcp"], ["nvl", "verbs", "self", "tcp"], ["tcp", "tcp", "tcp", "self"]]`,
		string(fields["transport"]))
	assert.JSONEq(t, `[[0, 1, 2], [0, 1], [0, 2], [3]]`, string(fields["nvl_ranks"]))
	assert.Contains(t, string(fields["reason"]), `["","same host, peer access both ways",`)

	fields, _ = fieldsOf(t, "", "plan", topologySamples+"job.json", "--rank", "2")
	assert.JSONEq(t, `[["mnnvl", "infiniband", "local", "ip"]]`, string(fields["link"]))

	const rank = `{"host": "a", "gpu": "g"}`
	got := invoke(t, `{"ranks": [`+strings.Repeat(rank+",", 99)+rank+"]}", "plan", "-")
	assert.Regexp(t, `(?m)^ +0-2,4-99 +nvl +same-gpu +same GPU$`, got.stdout)
	assert.Contains(t, got.stdout, "the first 16 of 100 ranks")

	got = invoke(t, `{"ranks": [`+rank+`, {"host": "b", "gpu": "h", "transport": "nvl"}]}`, "plan", "-")
	assert.Equal(t, exitFailure, got.status)
	assert.Contains(t, got.stderr, "rank 0 (a) cannot reach rank 1 (b)")
}

func TestDoctorCommand(t *testing.T) {
	fields, _ := fieldsOf(t, "", "doctor")
	for _, name := range []string{"self", "nvl", "mnnvl", "ibgda", "verbs", "tcp"} {
		assert.Contains(t, string(fields["transports"]), `"name": "`+name+`"`)
	}
	t.Setenv("MULTIPEER_NETWORK", "tcp")
	assert.Contains(t, invoke(t, "", "doctor").stdout, "verbs: MULTIPEER_NETWORK leaves it out")

	t.Setenv("MULTIPEER_MNNVL", "perhaps")
	for _, command := range []string{"doctor", "topo"} {
		got := invoke(t, "", command)
		assert.Equal(t, exitUsage, got.status)
		assert.Contains(t, got.stderr, "MULTIPEER_MNNVL")
	}
}

func TestUnreadableTopologyInput(t *testing.T) {
	for want, args := range map[string][]string{
		"standard input: found neither": {"topo", "-", "--json"},
		"not valid JSON":                {"plan", "-", "--json"},
		"with --save-facts":             {"plan", topologySamples + "eight-gpus.txt"},
		"no such file":                  {"topo", "absent.txt"},
		"is a directory":                {"plan", "."},
		"--rank 4":                      {"plan", topologySamples + "job.json", "--rank", "4"},
		"accepts 1 arg":                 {"plan"},
	} {
		got := invoke(t, "hello", args...)
		assert.Equal(t, exitUsage, got.status, want)
		assert.Contains(t, got.stderr, want)
		assert.Empty(t, got.stdout)
	}
}
