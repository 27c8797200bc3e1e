package main

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const moduleRoot, modulePath = "../..", "github.com/multipeer/multipeer/"

// forTests is the row of the packages that only tests import, above all others.
const forTests = 0

// documentedRows returns each package's row in the architecture's table, from 1 at the top.
func documentedRows(t *testing.T) map[string]int {
	t.Helper()
	page, err := os.ReadFile(moduleRoot + "/docs/architecture.md")
	require.NoError(t, err)
	parts := regexp.MustCompile(`(?s)\| packages \| job \|\n[-|]+\n(.*?)\n\nOnly tests import(.*?)\n\n`).FindStringSubmatch(string(page))
	require.NotNil(t, parts, "the table of packages")
	cells := []string{forTests: parts[2]}
	for line := range strings.Lines(parts[1]) {
		cells = append(cells, strings.Split(line, "|")[1])
	}
	rows, name := map[string]int{}, regexp.MustCompile("([`*])([\\w/]+)[`*]")
	for row, cell := range cells {
		for _, match := range name.FindAllStringSubmatch(cell, -1) {
			dir := match[2]
			if match[1] == "*" {
				dir = "internal/" + dir
			}
			assert.DirExists(t, path.Join(moduleRoot, dir))
			rows[dir] = row
		}
	}
	return rows
}

// TestImportsFollowTheArchitecture reads the files itself, so that those of every build tag count.
func TestImportsFollowTheArchitecture(t *testing.T) {
	rows := documentedRows(t)
	require.NoError(t, fs.WalkDir(os.DirFS(moduleRoot), ".", func(file string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == "testdata" || file == "build" || len(file) > 1 && file[0] == '.'):
			return fs.SkipDir
		case !strings.HasSuffix(file, ".go") || strings.HasSuffix(file, "_test.go"):
			return nil
		}
		row, listed := rows[path.Dir(file)]
		if !assert.True(t, listed, "docs/architecture.md does not list the package of %s", file) || row == forTests {
			return nil
		}
		source, err := parser.ParseFile(token.NewFileSet(), path.Join(moduleRoot, file), nil, parser.ImportsOnly)
		require.NoError(t, err)
		for _, spec := range source.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), modulePath)
			if other, listed := rows[imported]; ours && listed {
				assert.Greater(t, other, row, "%s imports %s, which is not in a row below its own", file, imported)
			}
		}
		return nil
	}))
}
