package layout

import (
	"testing"
	"unsafe"

	"github.com/multipeer/multipeer/internal/testkit/abitest"
)

func TestTheCompilerAgreesOnTheCheckingMode(t *testing.T) {
	abitest.Check(t, headers,
		abitest.Struct[WatchedPart]("WatchedPart", "Start", "start", "Bytes", "bytes", "Rank", "rank", "Stamp", "stamp"),
		abitest.Const("offsetof(Checks, sweeps)", unsafe.Offsetof(Checks{}.Sweeps)),
		abitest.Const("offsetof(Checks, parts_used)", unsafe.Offsetof(Checks{}.PartsUsed)),
		abitest.Const("offsetof(Checks, parts)", WatchedPartOffset(0)),
		abitest.Const("offsetof(Checks, claims)", WatchedPartOffset(WatchedParts)),
		abitest.Const("sizeof(Checks)", ChecksBytes),
		abitest.Const("kGapBytes", GapBytes),
		abitest.Const("kGapFill", GapFill),
		abitest.Const("WatchedPart::kFreed", PartFreed),
		abitest.Const("kFinding", finding),
	)
}
