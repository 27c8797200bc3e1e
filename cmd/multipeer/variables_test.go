package main

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var describingCommands = []string{"doctor", "topo", "topo " + topologySamples + "bridged.xml", "plan " + topologySamples + "job.json"}

func TestUnknownVariablesAreToldOf(t *testing.T) {
	for _, line := range describingCommands {
		got := start(t, "MULTIPEER_IB_HCAS=mlx5 "+line+" --json").wait()
		got.document(t, exitOK)
		assert.Equal(t, 1, strings.Count(got.stderr, "MULTIPEER_IB_HCAS"), "%s: %s", line, got.stderr)
	}
}

func TestEveryUnreadableSettingIsNamed(t *testing.T) {
	page, err := os.ReadFile("../../docs/configuration.md")
	require.NoError(t, err)
	names := regexp.MustCompile(`MULTIPEER_\w+`).FindAllString(string(page), -1)
	freeText, ranksOwn := "TOKEN HOST_ID CACHE_DIR PMIX_LIB", "RANK SIZE LOCAL_RANK ADDR LISTEN_FD"
	for _, name := range names {
		if slices.Contains(strings.Fields(freeText+" "+ranksOwn), strings.TrimPrefix(name, "MULTIPEER_")) {
			continue
		}
		t.Run(name, func(t *testing.T) {
			t.Setenv(name, "x:y")
			for _, line := range describingCommands {
				got := invoke(t, "", strings.Fields(line)...)
				assert.Equal(t, exitUsage, got.status, line)
				assert.Contains(t, got.stderr, name+"=", line)
			}
		})
	}
}
