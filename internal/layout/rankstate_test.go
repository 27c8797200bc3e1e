package layout

import (
	"testing"

	"github.com/multipeer/multipeer/internal/testkit/abitest"
)

func TestTheCompilerAgreesOnTheRankState(t *testing.T) {
	abitest.Check(t, headers,
		abitest.Struct[Window]("WindowData", "Local", "local", "Bytes", "bytes", "Parts", "parts", "Owner", "owner",
			"Offset", "offset", "Multicast", "multicast",
			"LifetimeWord", "lifetime_word", "LifetimeSerial", "lifetime_serial", "Identity", "identity"),
		abitest.Struct[RankState]("RankState", "HostPage", "host_page", "Failed", "failed", "Checks", "checks"),
		enum("Form", map[string]Form{"plain": Plain, "uneven": Uneven, "uneven_slice": UnevenSlice, "opened": Opened}),
		abitest.Const("kStateBlockBytes", StateBlockBytes),
		abitest.Const("kDepartedOffset", DepartedOffset),
	)
}
