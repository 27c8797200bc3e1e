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

func TestManualNamesEveryField(t *testing.T) {
	manual, err := os.ReadFile("../docs/reference/configuration.md")
	require.NoError(t, err)

	var patterns []string
	for _, settings := range []reflect.Type{reflect.TypeFor[transport.Config](), reflect.TypeFor[topology.Settings]()} {
		for field := range settings.Fields() {
			if field.IsExported() {
				patterns = append(patterns, "`(Config.)?"+field.Name+"`")
			}
		}
	}
	for _, pattern := range patterns {
		assert.True(t, regexp.MustCompile(pattern).Match(manual), "docs/reference/configuration.md lacks %s", pattern)
	}
}
