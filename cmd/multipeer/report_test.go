package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/cmd/multipeer/internal/doctor"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/report"
	"github.com/multipeer/multipeer/cmd/multipeer/internal/ui"
	"github.com/multipeer/multipeer/device"
	"github.com/multipeer/multipeer/internal/litmus"
)

// secrets are what a report must not hold, as variables.
const secrets = "MULTIPEER_TOKEN=hush1 MULTIPEER_TOKN=hush2 PMI_SHARED_SECRET=hush3 HF_TOKEN=hush4 "

// runReport runs a command line, and returns what it has written.
func runReport(t *testing.T, line string, status int) (r report.Report, text string) {
	t.Helper()
	name := filepath.Join(t.TempDir(), "r")
	got := start(t, secrets+line, "--for", "1ns", "--max-size", "8", "--output", name).wait()
	require.Equal(t, status, got.status, got.stderr)
	written, err := os.ReadFile(name + ".txt")
	require.NoError(t, err)
	document, err := os.ReadFile(name + ".json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(document, &r))
	assert.Equal(t, got.stdout, string(written))
	assert.NotContains(t, string(written)+string(document), "hush")
	assert.Equal(t, "(hidden)", r.Variables["MULTIPEER_TOKEN"])
	assert.Equal(t, status == exitOK, r.OK)
	return r, string(written)
}

func TestReportCoversEachKindOfLink(t *testing.T) {
	r, text := runReport(t, "MULTIPEER_NETWORK=tcp report --hosts 2", exitOK)
	assert.Equal(t, []int{2, 4, 12}, []int{len(r.Hosts), len(r.Ranks), len(r.Pairs)})
	require.Len(t, r.Ordering, 2*len(litmus.Protocols))
	for i, o := range r.Ordering {
		want := map[string]int{"nvl over shm": 4, "tcp over ip": 8}[o.String()]
		if litmus.Protocols[i/2].Mapped && o.Transport == "tcp" {
			want = 0
		}
		assert.Equal(t, []int{want, 2 * want}, []int{o.Pairs, int(o.Rounds)}, "%s by %v", o.Protocol, o.Kind)
	}
	var curves []string
	for _, curve := range r.Curves {
		curves = append(curves, curve.Name+" "+string(curve.Link))
	}
	assert.Equal(t, "pingpong shm, put shm, get shm, pingpong ip, put ip, get ip, barrier ip, allreduce ip, alltoall ip", strings.Join(curves, ", "))
	assert.Regexp(t, `(?s)4 ranks on 2 hosts.*\ntcp over ip +8 .*\ntcp over ip +put_signal +8 +16 +0 +ok\n.*\nget: rank .*\nok: no wrong or stale data`, text)
}

func TestReportNamesTheRanksThatHadNoGPU(t *testing.T) {
	text := func(kinds ...device.Kind) string {
		r := &report.Report{OK: true, Hosts: []report.Host{{Doctor: &doctor.Report{}}}}
		for _, kind := range kinds {
			r.Ranks = append(r.Ranks, report.Rank{Device: kind})
		}
		var out strings.Builder
		printReport(ui.New(&out), r)
		return out.String()
	}
	assert.Regexp(t, `(?s)4 ranks on 1 host,.*\nNo GPU was tested for 3 ranks \(0,2-3\), `, text(device.Host, device.CUDA, device.Host, device.Host))
	assert.NotContains(t, text(device.CUDA, device.CUDA), "No GPU")
}

func TestAFailedJobStillGetsAReport(t *testing.T) {
	for line, want := range map[string]string{
		// The launcher of one rank leaves the user's token in place.
		"MULTIPEER_SIZE=1 CUDA_VISIBLE_DEVICES= report --device cuda": `(?is)FAILED in starting:\n.*(cuda|GPU)`,
		"report -n 2 --hosts 2 --transport nvl":                       `(?s)FAILED in connecting:\n.*cannot reach rank`,
		"report -n 2 --save-facts /dev/full":                          `(?s)FAILED in starting:\n.*no space`,
	} {
		r, text := runReport(t, line, exitFailure)
		assert.Regexp(t, want, text, line)
		assert.NotEmpty(t, r.Hosts, line)
	}
}

func TestAKilledJobLeavesADraft(t *testing.T) {
	name := filepath.Join(t.TempDir(), "r")
	p := start(t, "run -n 2 sh -c", `echo $$ >"$1.$MULTIPEER_RANK"; exec "$0" report --for 1h --output "$1"`, os.Args[0], name)
	text := func(suffix string) string {
		data, _ := os.ReadFile(name + suffix) // It may not be there yet.
		return strings.TrimSpace(string(data))
	}
	assert.Eventually(t, func() bool { return strings.Contains(text(".json"), `"stopped_in": "the ordering tests"`) }, time.Minute, 20*time.Millisecond)
	rank0, err := strconv.Atoi(text(".0"))
	require.NoError(t, err)
	require.NoError(t, unix.Kill(rank0, unix.SIGKILL))
	p.wait()
	assert.Regexp(t, `(?s)\nnvl over shm +2 .*FAILED in the ordering tests:\n.*was killed`, text(".txt"))
}

func TestReportRefusesBadFlagsAndWritesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, flag := range []string{"--max-size=4", "--max-size=65G", "--output=", "--output=absent/r"} {
		got := invoke(t, "", "report", "--device=host", flag)
		assert.Equal(t, exitUsage, got.status, flag)
		assert.Contains(t, got.stderr, strings.Split(flag, "=")[0])
	}
	assert.NoFileExists(t, "multipeer-report.txt")
}
