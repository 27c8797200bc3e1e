package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/multipeer/multipeer/topology"
)

func TestCheck(t *testing.T) {
	for line, ranks := range map[string]int{
		"check --json":      4,
		"check --json -n 1": 1,
		"check --json -n 8 --device HOST --transport nvl --strict": 8,
		"run -n 3 -- SELF check --json":                            3,
	} {
		got := start(t, line).wait()
		doc := got.document(t, exitOK)
		assert.Empty(t, got.stderr, line)
		assert.Subset(t, doc, map[string]any{"ok": true, "ranks": float64(ranks), "device": "host"}, line)
		require.Len(t, doc["pairs"], ranks*ranks, line)
		for i, pair := range doc["pairs"].([]any) {
			want := map[string]any{"from": float64(i / ranks), "to": float64(i % ranks), "transport": "nvl", "link": "shm", "bytes": 1048576.0, "ok": true}
			if want["from"] == want["to"] {
				want["transport"], want["link"] = "self", "local"
			}
			assert.Subset(t, pair, want, line)
			assert.Contains(t, pair, "reason")
		}
	}
}

func TestCheckForPeople(t *testing.T) {
	got := start(t, "MULTIPEER_TIMOUT=1s check -n 2").wait()
	require.Equal(t, exitOK, got.status, got.stderr)
	assert.Regexp(t, `^from +to +transport +link +NIC +GB/s +result +reason\n.*\n +0 +1 +nvl +shm +- +\d+\.\d +ok`, got.stdout)
	assert.Contains(t, got.stdout, "ok: 2 x 2 pairs on the host device, 4 MiB verified")
	assert.NotContains(t, got.stdout+got.stderr, "\x1b")
	assert.Equal(t, 1, strings.Count(got.stderr, "MULTIPEER_TIMOUT"), got.stderr)
}

func TestSavedFactsPlanTheSameJob(t *testing.T) {
	for _, line := range sampleOf("check --hosts 2", "run -n 4 --hosts 2 SELF check", "run -n 4 SELF check --hosts 2") {
		facts := filepath.Join(t.TempDir(), "facts.json")
		checked := start(t, line, "--json", "--save-facts", facts).wait().document(t, exitOK)
		planned := invoke(t, "", "plan", facts, "--json").document(t, exitOK)["transport"].([]any)
		require.Len(t, checked["pairs"], 16)
		for i, pair := range checked["pairs"].([]any) {
			assert.Subset(t, pair, map[string]any{"transport": planned[i/4].([]any)[i%4], "ok": true, "bytes": 1048576.0}, line)
			assert.Equal(t, i/4/2 != i%4/2, !slices.Contains([]any{"self", "nvl"}, pair.(map[string]any)["transport"]), line)
		}
	}
}

func TestFailuresAreToldOnce(t *testing.T) {
	for line, want := range map[string]string{
		"MULTIPEER_NETWORK=verbs check --transport tcp": "allows only the networks",
		"check --transport nvl --hosts 2":               "cannot reach rank",
		"check --save-facts /dev/full":                  "rank 0.*--save-facts.*no space",
		"CUDA_VISIBLE_DEVICES= check --device cuda":     "(?i)cuda|GPU",
		"MULTIPEER_NETWORK=none bench put --hosts 2":    "cannot reach rank 1",
		"bench put --max-size 8 --plot /dev/full -n1":   "no space",
	} {
		got := start(t, line, "--json").wait()
		doc := got.document(t, exitFailure)
		assert.Regexp(t, want, got.stderr, line)
		assert.Equal(t, 1, strings.Count("\n"+got.stderr, "\nmultipeer: "), got.stderr)
		if doc["rows"] == nil {
			assert.Equal(t, false, doc["ok"], line)
			assert.Regexp(t, want, doc["error"], line)
		}
	}
}

func TestRankZeroTellsOfAFailedMeeting(t *testing.T) {
	// Rank 0 is given its socket, so that the other rank can dial no port but this test's.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	socket, err := listener.File()
	require.NoError(t, err)
	defer socket.Close()

	common := fmt.Sprintf("MULTIPEER_SIZE=3 MULTIPEER_TIMEOUT=1s MULTIPEER_TOKEN=t MULTIPEER_ADDR=%v check --json", listener.Addr())
	first := prepare(t, "MULTIPEER_RANK=0 MULTIPEER_LISTEN_FD=3 "+common)
	first.ExtraFiles = []*os.File{socket}
	require.NoError(t, first.Start())
	second := start(t, "MULTIPEER_RANK=1 "+common).wait()
	assert.Equal(t, exitFailure, second.status)
	assert.Empty(t, second.stdout)
	doc := first.wait().document(t, exitFailure)
	assert.Equal(t, false, doc["ok"])
	assert.Contains(t, doc["error"], "did not arrive")
}

func TestOnlyRankZeroNeedsTheFolder(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(dir, "0"), 0o777))
	got := start(t, "run -n 2 sh -c", `exec "$0" check --save-facts "$1/$MULTIPEER_RANK/facts.json"`, os.Args[0], dir).wait()
	assert.Equal(t, exitOK, got.status, got.stderr)
}

func TestWrongUsage(t *testing.T) {
	for line, want := range map[string]string{
		"":                                    "Available Commands",
		"chek":                                "Did you mean",
		"check extra":                         `"extra"`,
		"check --jsno":                        "unknown flag",
		"check -n 0":                          "from 1 to 1024",
		"run -np 2 true":                      "as -n N, not -np",
		"check -n two":                        `"two"`,
		"check --hosts 3":                     "4 ranks into 3 equal hosts",
		"check --device tpu":                  `--device "tpu"`,
		"check --transport pigeon":            `"pigeon"`,
		"check --for 30":                      "missing unit",
		"check --for -1s":                     "negative",
		"MULTIPEER_TIMEOUT=soon check --json": "MULTIPEER_TIMEOUT",
		"MULTIPEER_WAIT_TIMEOUT=1 check":      "MULTIPEER_WAIT_TIMEOUT",
		"MULTIPEER_DEBUG=loud check":          "MULTIPEER_DEBUG",
		"MULTIPEER_NETWORK=pigeon check":      "MULTIPEER_NETWORK",
		"MULTIPEER_DEVICE=tpu check":          "MULTIPEER_DEVICE",
		"MULTIPEER_RANK=0 MULTIPEER_SIZE=1 check -n 2": "leave -n out",
		"run -- true":                             "how many ranks",
		"run -n 2":                                "no program",
		"run -n 2 -- ./absent":                    "./absent",
		"bench":                                   "name one benchmark",
		"bench shove":                             "choose from put, get, sendrecv, pingpong",
		"bench put --min-size 1X":                 "not a size",
		"bench put --min-size 0":                  "at least 1 byte",
		"bench put --min-size 2K --max-size 1K":   "above the largest",
		"bench put --max-size 1T":                 "limit of 64 GiB",
		"bench put --blocks 1025":                 "1 to 1024",
		"bench put --threads -1":                  "1 to 1024",
		"bench put --call putsignal":              "only pingpong",
		"bench pingpong --call shout":             `"shout"`,
		"bench allreduce --min-size 6":            "a multiple of 4",
		"bench allreduce --threads 513":           "1 to 512",
		"bench allreduce put":                     "put runs alone",
		"bench moe moe":                           "named twice",
		"bench moe --tokens -1":                   "1 to 131072",
		"bench alltoall --tokens 1":               "only moe",
		"bench pingpong -n 1":                     "needs two ranks",
		"bench put --plot absent/put.svg":         "--plot",
		"check --save-facts absent/facts.json":    "--save-facts",
		"check --save-facts /dev/null/facts.json": "--save-facts",
		"topo --svg absent/topo.svg":              "--svg",
		"topo --svg .":                            "is a folder",
		"MULTIPEER_RANK=0 MULTIPEER_SIZE=1 check --json --save-facts absent/facts.json": "--save-facts",
		"MULTIPEER_RANK=0 MULTIPEER_SIZE=1 bench put --plot absent/put.svg":             "--plot",
		"help nosuch":       `"nosuch"`,
		"help check nosuch": `"check nosuch"`,
		"completion foo":    `"foo"`,
		"completion":        "bash, fish, powershell, zsh",
	} {
		got := start(t, line).wait()
		assert.Equal(t, exitUsage, got.status, "%s: %s", line, got.stderr)
		assert.Contains(t, got.stderr, want, line)
		assert.Empty(t, got.stdout, line)
	}
}

func TestBench(t *testing.T) {
	for _, name := range sampleOf("pingpong --call putsignal", "put", "get", "sendrecv", "pingpong", "alltoall") {
		doc := start(t, "bench "+name+" --min-size 512 --max-size 1k --json").wait().document(t, exitOK)
		assert.Subset(t, doc, map[string]any{"name": strings.Fields(name)[0], "ranks": 2.0, "device": "host"})
		require.Len(t, doc["rows"], 2)
		for i, row := range doc["rows"].([]any) {
			assert.Subset(t, row, map[string]any{"bytes": float64(int(512) << i), "wrong": 0.0})
			assert.Positive(t, row.(map[string]any)["us"])
			assert.Positive(t, row.(map[string]any)["gbps"])
		}
	}
}

func TestBenchForPeople(t *testing.T) {
	plot := filepath.Join(t.TempDir(), "put.svg")
	got := start(t, "bench put --min-size 2MiB --plot", plot).wait()
	require.Equal(t, exitOK, got.status, got.stderr)
	assert.Regexp(t, `^put: rank 0 and rank 1, nvl over shm.*\n +size .* memcpy GB/s\n2 MiB .*\n$`, got.stdout)
	svg, err := os.ReadFile(plot)
	require.NoError(t, err)
	assert.Contains(t, string(svg), ">memcpy</text>")
}

func TestBenchOfSeveral(t *testing.T) {
	dir, line, ranks := t.TempDir(), "bench moe startup --tokens 1 --json", 8.0
	if testing.Short() {
		line, ranks = line+" -n 2", 2
	}
	doc := start(t, line, "--plot", filepath.Join(dir, "a.svg")).wait().document(t, exitOK)
	require.Len(t, doc["reports"], 2)
	for i, name := range []string{"moe", "startup"} {
		assert.Subset(t, doc["reports"].([]any)[i], map[string]any{"name": name, "ranks": ranks, "ok": true})
		assert.FileExists(t, filepath.Join(dir, "a-"+name+".svg"))
	}
}

func TestRun(t *testing.T) {
	got := start(t, "run -n 2 sh -c", `echo out; echo err >&2; exit $((MULTIPEER_RANK * 7))`).wait()
	assert.Equal(t, outcome{exitFailure, "out\nout\n", "err\nerr\nmultipeer: rank 1 exited with status 7\n"}, got)
}

// longCheck starts a check that would run for an hour, and returns its ranks' processes once they have met.
func longCheck(t *testing.T) (*process, map[string]int) {
	facts := filepath.Join(t.TempDir(), "facts.json")
	p := start(t, "check -n 3 --for 1h --json --save-facts", facts)
	require.Eventually(t, func() bool { return unix.Access(facts, unix.F_OK) == nil }, time.Minute, 10*time.Millisecond)
	time.Sleep(200 * time.Millisecond) // most often into the traffic; any moment must do
	ranks := map[string]int{}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", p.Process.Pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for pid := range strings.FieldsSeq(string(children)) {
			environ, _ := os.ReadFile("/proc/" + pid + "/environ")
			if _, after, ok := strings.Cut(string(environ), "MULTIPEER_RANK="); ok {
				ranks[after[:1]], _ = strconv.Atoi(pid)
			}
		}
	}
	require.Len(t, ranks, 3)
	return p, ranks
}

func TestInterruptedCheck(t *testing.T) {
	p, _ := longCheck(t)
	require.NoError(t, p.Process.Signal(unix.SIGINT))
	assert.Equal(t, map[string]any{"ok": false, "error": "stopped by SIGINT"}, p.wait().document(t, exitFailure))
}

func TestDeadRankIsNamed(t *testing.T) {
	for _, rank := range sampleOf("0", "2") {
		p, ranks := longCheck(t)
		require.NoError(t, unix.Kill(ranks[rank], unix.SIGKILL))
		assert.Contains(t, p.wait().document(t, exitFailure)["error"], "rank "+rank)
	}
}

func TestRanksEndWithTheirLauncher(t *testing.T) {
	p, _ := longCheck(t)
	require.NoError(t, p.Process.Kill())
	ended := make(chan outcome)
	go func() { ended <- p.wait() }()
	select {
	case <-ended:
	case <-time.After(time.Minute):
		require.Fail(t, "the ranks still hold standard error open")
	}
}

func TestSharerOfGPU(t *testing.T) {
	a, b, cpu := topology.Facts{GPU: "a"}, topology.Facts{GPU: "b"}, topology.Facts{GPU: "host", Device: "host"}
	assert.Equal(t, 2, sharerOfGPU([]topology.Facts{a, b, a, b}))
	for _, apart := range [][]topology.Facts{{a}, {a, b}, {cpu, cpu}} {
		assert.Zero(t, sharerOfGPU(apart))
	}
}
