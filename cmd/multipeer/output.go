package main

import (
	"fmt"
	"os"
	"path/filepath"
)

// checkOutput refuses, before the work is done, a flag's path at which no file can lie.
func checkOutput(flag, path string) error {
	if path == "" {
		return nil
	}
	// With the slash, a file does not pass for the folder.
	if _, err := os.Stat(filepath.Dir(path) + "/"); err != nil {
		return badInput(fmt.Errorf("--%s: %w", flag, err))
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return badInput(fmt.Errorf("--%s: %s is a folder; name a file", flag, path))
	}
	return nil
}
