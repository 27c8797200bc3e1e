package layout

import (
	"testing"

	"github.com/multipeer/multipeer/internal/testkit/abitest"
)

func TestTheCompilerAgreesOnTheHandle(t *testing.T) {
	abitest.Check(t, headers,
		abitest.Struct[Handle]("HandleData", "Version", "version", "Channels", "channels", "Signals", "signals",
			"Barriers", "barriers", "Rank", "rank", "Size", "size", "NVLRank", "nvl_rank", "NVLSize", "nvl_size",
			"StagingBytes", "staging_bytes", "TimeoutNs", "timeout_ns", "Peers", "peers", "NVLRanks", "nvl_ranks", "State", "state",
			"QueuedPeers", "queued_peers", "AtomicPeers", "atomic_peers", "Members", "members", "WorldSize", "world_size",
			"Kernel", "kernel", "OtherQueuedPeers", "other_queued_peers"),
		abitest.Struct[Member]("Member", "World", "world", "NVLRank", "nvl_rank"),
		abitest.Const("kVersion", Version),
		abitest.Const("kLenient", lenient),
		abitest.Const("kHolds", holds),
	)
}

// A kernel of another version reports that through these, so the numbers here must never change.
func TestWhatEveryVersionKeeps(t *testing.T) {
	var claims []abitest.Claim
	for expression, value := range map[string]int{
		"sizeof(HandleData)": 96, "offsetof(HandleData, version)": 0, "sizeof(HandleData::version)": 2,
		"offsetof(HandleData, timeout_ns)": 24, "offsetof(HandleData, state)": 48, "kLenient": 1, "kHolds": 2,
		"offsetof(RankState, host_page)": 0, "offsetof(RankState, failed)": 8,
		"offsetof(HostPage, held)": 4, "offsetof(HostPage, released)": 8, "offsetof(HostPage, code)": 64,
		"offsetof(HostPage, wait)": 68, "offsetof(HostPage, want)": 80, "offsetof(HostPage, seen)": 88,
		"offsetof(HostPage, details)": 128, "sizeof(HostPage::details)": 512,
		"int(Code::aborted)": 3, "int(Code::bad_version)": 13, "int(Wait::refused)": 12,
	} {
		claims = append(claims, abitest.Const(expression, value))
	}
	abitest.Check(t, headers, claims...)
}
