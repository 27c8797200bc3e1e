package topology

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBadFacts(t *testing.T) {
	const ok = "'host': 'a', 'gpu': 'g'"
	for text, want := range map[string]string{
		"{\n\"ranks\": [,]}":              "line 2: not valid JSON",
		`{"ranks": [{"host": "a"`:         "not valid JSON",
		jobOf(ok) + jobOf(ok):             "not valid JSON",
		`[{"host": "a", "gpu": "g"}]`:     "found a JSON array; want an object",
		`{"ranks": []}`:                   "no ranks",
		`{"ranks": [null]}`:               `rank 0: "host" is missing`,
		`{"version": 2, "ranks": [{}]}`:   "version 2",
		strings.Repeat("[", 1<<20):        "deeper than the limit of 64",
		"[" + strings.Repeat("0,", 1<<21): "longer than the limit",

		jobOf(ok, "'host': 'a'"):                              `rank 1: "gpu" is missing`,
		jobOf("'host': 'a', 'gpu': 0"):                        `rank 0: "gpu" is a JSON number; want a string`,
		jobOf(ok + ", 'p2p': 'no'"):                           `"p2p" is a JSON string; want true or false`,
		jobOf(ok + ", 'rdma': 'tcp'"):                         `rdma is "tcp"`,
		jobOf(ok + ", 'mnnvl': 'yes'"):                        `mnnvl is "yes"`,
		jobOf(ok + ", 'mnnvl': 'on'"):                         "no NVLink fabric",
		jobOf(ok + ", 'mnnvl': 'on'" + inFabric("0", 1)):      "no NVLink fabric",
		jobOf(ok + inFabric("g", 1)):                          "not a UUID",
		jobOf(ok + inFabric("1", -1)):                         `"fabric.clique" is a JSON number -1`,
		jobOf(ok, ok+", 'nvl_ranks': [0]"):                    "rank 1: nvl_ranks (MULTIPEER_NVL_RANKS) must include the rank itself",
		jobOf(ok + ", 'nvl_ranks': []"):                       "must include the rank itself",
		jobOf(ok + ", 'nvl_ranks': [0, 1]"):                   "names rank 1, but the job has ranks 0 to 0",
		jobOf(ok + ", 'peer_links': [{}]"):                    "peer_links has 1 entries",
		jobOf(ok + ", 'nics': [{'name': 'a', 'link': 'ip'}]"): `link is "ip"`,
		jobOf(ok + ", 'nics': [{'subnet': 'x'}]"):             `a NIC has no "name"`,
	} {
		_, _, err := ReadFacts(strings.NewReader(text))
		assert.ErrorContains(t, err, want, "%.100s", text)
	}
}

func TestFactsAsPeopleSaveThem(t *testing.T) {
	clean := sample(t, "job.json")
	want, _, err := ReadFacts(strings.NewReader(clean))
	require.NoError(t, err)
	for name, text := range map[string]string{
		"a code fence":   "```json\n" + clean + "```\n",
		"from Windows":   utf16Of("\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n")),
		"upper case":     strings.NewReplacer("ibgda", "IBGDA", "aabb", "AABB").Replace(clean),
		"a dashed UUID":  strings.ReplaceAll(clean, "00112233445566778899", "00112233-4455-6677-8899-"),
		"a later remark": strings.Replace(clean, "{", `{"remark": "[[[\"{",`, 1),
	} {
		got, warnings, err := ReadFacts(strings.NewReader(text))
		require.NoError(t, err, name)
		assert.Empty(t, warnings, name)
		assert.Equal(t, want, got, name)
	}
}

// Release 0.1 wrote the sample, with every field that it had.
func TestFactsOfTheFirstReleaseOpenWhole(t *testing.T) {
	text := sample(t, "facts-0.1.json")
	facts, warnings, err := ReadFacts(strings.NewReader(text))
	require.NoError(t, err)
	assert.Empty(t, warnings)

	var saved strings.Builder
	require.NoError(t, WriteFacts(&saved, facts))
	assert.JSONEq(t, text, saved.String())
}

func TestANullCliqueIsReadAsZeroAndNeverWritten(t *testing.T) {
	text := jobOf("'host': 'a', 'gpu': 'g'"+strings.Replace(inFabric("1", 7), "7", "null", 1), "'host': 'b', 'gpu': 'h'")
	require.Contains(t, text, `"clique": null`)
	facts, warnings, err := ReadFacts(strings.NewReader(text))
	require.NoError(t, err)
	assert.Empty(t, warnings)

	var saved strings.Builder
	require.NoError(t, WriteFacts(&saved, facts))
	assert.Contains(t, saved.String(), `1","clique":0}`)
	assert.NotContains(t, saved.String(), "null")
}

func TestAMisspeltFactIsWarnedOfOnce(t *testing.T) {
	facts, warnings, err := ReadFacts(strings.NewReader(strings.ReplaceAll(sample(t, "job.json"), "peer_access", "peer_acess")))
	require.NoError(t, err)
	assert.Equal(t, []string{`rank 0: the unknown field "peer_acess" is ignored`}, warnings)
	assert.Equal(t, IBGDA, facts[0].RDMA)
}

func FuzzReadFacts(f *testing.F) {
	f.Add(sample(f, "job.json"))
	var saved strings.Builder
	require.NoError(f, WriteFacts(&saved, railJob(9)))
	f.Add(saved.String())
	f.Fuzz(func(t *testing.T, text string) {
		facts, _, err := ReadFacts(strings.NewReader(text))
		if err != nil {
			return
		}
		plan, err := NewPlan(facts)
		require.NoError(t, err)
		for rank := 1; rank < plan.Size(); rank++ {
			require.Equal(t, plan.Pair(0, rank).Transport, plan.Pair(rank, 0).Transport)
			require.NotEmpty(t, plan.Reason(0, rank))
		}
	})
}
