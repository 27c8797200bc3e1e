package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCompletion(t *testing.T) {
	const anyFile, noFile, someFiles = ":0", ":4", ":8"
	for typed, want := range map[string]string{
		"doc":                 "doctor " + noFile,
		"bench ping":          "pingpong " + noFile,
		"check ":              noFile,
		"check --for ":        noFile,
		"check --device ":     "auto cuda host " + noFile,
		"check --save-facts ": "json " + someFiles,
		"bench --transport ":  "auto nvl ibgda verbs tcp " + noFile,
		"bench --call ":       "sendrecv putsignal " + noFile,
		"bench --plot ":       "svg " + someFiles,
		"topo --svg ":         "svg " + someFiles,
		"plan ":               anyFile,
	} {
		got := invoke(t, "", strings.Split("__completeNoDesc "+typed, " ")...)
		assert.Equal(t, want, strings.Join(strings.Fields(got.stdout), " "), typed)
	}
}
