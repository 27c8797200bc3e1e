package layout

import (
	"testing"

	"github.com/multipeer/multipeer/internal/testkit/abitest"
)

func TestTheCompilerAgreesOnTheHostPage(t *testing.T) {
	abitest.Check(t, headers,
		abitest.Struct[HostPage]("HostPage", "abort", "abort", "held", "held", "released", "released", "cut", "cut", "code", "code", "wait", "wait", "peer", "peer",
			"index", "index", "want", "want", "seen", "seen", "details", "details", "waitReports", "wait_reports"),
		abitest.Const("offsetof(HostPage, wait_reports)", StatusPageBytes),
		abitest.Const("kAbort", abortBit),
		abitest.Const("kFailsAlone", failsAloneBit),
		abitest.Const("kChecksumFactor", checksumFactor),
		abitest.Const("kRefusalValues", refusalValues),
		abitest.Const("kAgeShift", ageShift),
		enum("Code", map[string]Code{
			"ok": OK, "pending": Pending, "timeout": Timeout, "aborted": Aborted, "mismatch": Mismatch, "network": Network,
			"unconnected": Unconnected, "bad_rank": BadRank, "bad_channel": BadChannel, "bad_signal": BadSignal,
			"bad_barrier": BadBarrier, "bad_window": BadWindow, "bad_argument": BadArgument, "bad_version": BadVersion,
			"no_room": NoRoom, "withdrawn": Withdrawn,
		}),
		enum("Wait", map[string]Wait{
			"packet_room": WaitPacketRoom, "packet": WaitPacket, "staging_room": WaitStagingRoom, "staging_data": WaitStagingData,
			"signal": WaitSignal, "signal_lock": WaitSignalLock, "barrier": WaitBarrier, "queue_turn": WaitQueueTurn,
			"completion": WaitCompletion, "flag": WaitFlag, "none": WaitNone, "calls_differ": WaitCallsDiffer,
			"refused": WaitRefused, "word": WaitWord,
		}),
	)
}
