//go:build cgo

package hostdev

// void multipeer_report_crashes(void);
import "C"

import "sync"

const haveCgo = true

// reportCrashes makes a crash in any host kernel of the process name its kernel, block and thread.
var reportCrashes = sync.OnceFunc(func() { C.multipeer_report_crashes() })
