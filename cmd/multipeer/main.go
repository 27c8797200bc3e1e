// Command multipeer checks, measures and explains how GPU ranks reach each other.
//
// It exits with 0 on success, 1 on failure, and 2 on wrong usage or unreadable input.
package main

import (
	"context"
	"os"
)

func main() {
	os.Exit(execute(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}
