package main

// #include "bridge.h"
import "C"

import (
	"os"
	"strings"
	"sync"
)

var adopting sync.Mutex

// adoptEnvironment makes Go's environment equal to C's. Go took its copy from the start of the process,
// and does not see what setenv or Python's os.environ have changed since.
//
// Go passes each change on to C, where it is none, so that C's list is not moved under other threads.
func adoptEnvironment() {
	adopting.Lock()
	defer adopting.Unlock()
	current := map[string]string{}
	for _, entry := range stringsOf(C.bridge_environment()) {
		name, value, _ := strings.Cut(entry, "=")
		if _, twice := current[name]; !twice {
			current[name] = value
		}
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if _, kept := current[name]; !kept {
			_ = os.Unsetenv(name) // it cannot fail on Linux
		}
	}
	for name, value := range current {
		if old, set := os.LookupEnv(name); !set || old != value {
			_ = os.Setenv(name, value) // only an empty name fails, which nobody reads
		}
	}
}
