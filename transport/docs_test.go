package transport_test

import (
	"os"
	"reflect"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/multipeer/multipeer/topology"
	"github.com/multipeer/multipeer/transport"
)

func TestManualNamesEverySetting(t *testing.T) {
	manual, err := os.ReadFile("../docs/configuration.md")
	require.NoError(t, err)
	declarations, err := os.ReadFile("../internal/env/names.go")
	require.NoError(t, err)

	var patterns []string
	for _, match := range regexp.MustCompile(`declare\("(\w+)"\)`).FindAllSubmatch(declarations, -1) {
		patterns = append(patterns, "`MULTIPEER_"+string(match[1])+"`")
	}
	require.NotEmpty(t, patterns)
	for _, settings := range []reflect.Type{reflect.TypeFor[transport.Config](), reflect.TypeFor[topology.Settings]()} {
		for field := range settings.Fields() {
			patterns = append(patterns, "`(Config.)?"+field.Name+"`")
		}
	}
	for _, pattern := range patterns {
		assert.True(t, regexp.MustCompile(pattern).Match(manual), "docs/configuration.md lacks %s", pattern)
	}
}
