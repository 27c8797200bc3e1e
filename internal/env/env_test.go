package env

import (
	"bytes"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestValues(t *testing.T) {
	const v = Var("MULTIPEER_X")
	integer := func() (any, error) { return v.Int(7, 0, 9) }
	boolean := func() (any, error) { return v.Bool(true) }
	choice := func() (any, error) { return v.Choice("a", "a", "b") }
	duration := func() (any, error) { return v.Duration(time.Hour) }
	orOff := func() (any, error) { return v.DurationOrOff(time.Hour) }
	for _, c := range []struct {
		text string
		read func() (any, error)
		want any // nil for an error
	}{
		{"", integer, 7}, {" 3\r", integer, 3}, {`"4"`, integer, 4}, {"10", integer, nil}, {"x", integer, nil},
		{"", boolean, true}, {"OFF", boolean, false}, {"1", boolean, true}, {"maybe", boolean, nil},
		{"", choice, "a"}, {"B", choice, "b"}, {"c", choice, nil},
		{"30S", duration, 30 * time.Second}, {"30", duration, nil}, {"-1s", duration, nil}, {"off", duration, nil},
		{"Off", orOff, time.Duration(0)}, {"", orOff, time.Hour}, {"0s", orOff, nil},
	} {
		t.Setenv(string(v), c.text)
		got, err := c.read()
		if c.want == nil {
			require.ErrorContains(t, err, `MULTIPEER_X="`+c.text+`": want`)
			continue
		}
		require.NoError(t, err, c.text)
		assert.Equal(t, c.want, got, c.text)
	}
}

func TestList(t *testing.T) {
	t.Setenv(string(Network), " ibgda, ,verbs,")
	assert.Equal(t, []string{"ibgda", "verbs"}, Network.List())
}

func TestErrorHidesControlCharacters(t *testing.T) {
	t.Setenv(string(Rank), "\x1b[2J")
	_, err := Rank.Int(0, 0, 1)
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "\x1b")
}

func TestLoggerLevel(t *testing.T) {
	t.Setenv(string(Debug), "INFO")
	log, err := Logger()
	require.NoError(t, err)
	assert.True(t, log.Enabled(t.Context(), slog.LevelInfo))
	assert.False(t, log.Enabled(t.Context(), slog.LevelDebug))

	t.Setenv(string(Debug), "loud")
	log, err = Logger()
	require.ErrorContains(t, err, "MULTIPEER_DEBUG")
	assert.False(t, log.Enabled(t.Context(), slog.LevelInfo))
}

func TestUnknownNamesAreWarnedOf(t *testing.T) {
	t.Setenv("MULTIPEER_TIMOUT", "1s")
	t.Setenv("MULTIPEER_NOTHING_LIKE_IT", "1")
	t.Setenv(string(Rank), "1")
	var out bytes.Buffer
	warnOfUnknown(slog.New(slog.NewTextHandler(&out, nil)))
	assert.Contains(t, out.String(), "name=MULTIPEER_TIMOUT did_you_mean=MULTIPEER_TIMEOUT\n")
	assert.Contains(t, out.String(), "name=MULTIPEER_NOTHING_LIKE_IT\n")
	assert.NotContains(t, out.String(), "MULTIPEER_RANK")
}

func TestTheManualHasTheSameVariables(t *testing.T) {
	page, err := os.ReadFile("../../docs/reference/configuration.md")
	require.NoError(t, err)
	documented := regexp.MustCompile(prefix+`\w+`).FindAllString(string(page), -1)
	slices.Sort(documented)
	var declared []string
	for _, d := range All {
		declared = append(declared, string(d.Var))
	}
	assert.ElementsMatch(t, declared, slices.Compact(documented))
}
