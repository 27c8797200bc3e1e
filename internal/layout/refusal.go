package layout

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// refusalValues is how many words of a refusal's details hold its values. Its text fills the rest.
const refusalValues = 8

// finding is the index of a refusal whose text is a whole finding of the checking mode.
const finding = 1

var (
	placeholder = regexp.MustCompile(`\{(x|peer)?\}`)

	// refusalAdvice has each code's name in C++, and what to do about it.
	refusalAdvice = map[Code][2]string{
		Unconnected: {"unconnected", "connect the peer first, and use nvl() only for a mapped peer and ibgda() only for one with a queue"},
		BadRank:     {"bad_rank", "use a rank from 0 to below the handle's size()"},
		BadChannel:  {"bad_channel", "use a channel below the handle's channels(), or a lane below the communicator's lanes()"},
		BadSignal:   {"bad_signal", "use a signal below the handle's signals(), or give the transport more"},
		BadBarrier:  {"bad_barrier", "use a barrier below the handle's barriers(), or give the transport more"},
		BadWindow:   {"bad_window", "stay within the window, put a flag, a value or an atomic on a multiple of its size, and use this transport's windows"},
		BadArgument: {"bad_argument", "give buffers that are not null, hold whole and aligned elements, and do not partly overlap"},
		NoRoom:      {"no_room", "give it room for all that the peers send"},
		Withdrawn:   {"withdrawn", "that rank has withdrawn the window's token, so let it do that only when this rank is done, or make the call on a lenient channel"},
	}
)

// PeerHadClosed reports whether a call was refused because its peer had closed: see departure.cuh.
func (f *Fault) PeerHadClosed() bool {
	return f.Wait == WaitRefused && Code(f.Seen) == Unconnected && strings.Contains(f.refusal(), "closed its transport")
}

// refusal describes a call that a kernel has refused: see multipeer::detail::refuse.
func (f *Fault) refusal() string {
	why := Code(f.Seen)
	if why == BadVersion {
		return fmt.Sprintf("a kernel's call was refused (bad_version): the kernel was built with the headers of layout %d, "+
			"and this library has layout %d; build it again with this library's headers", f.Want, Version)
	}
	text, _, _ := strings.Cut(string(Bytes(f.Details[refusalValues:]...)), "\x00")
	if f.Index == finding {
		return "MULTIPEER_CHECK: " + text
	}
	values := f.Details[:refusalValues]
	text = placeholder.ReplaceAllStringFunc(text, func(place string) string {
		if place == "{peer}" {
			return fmt.Sprint("rank ", f.Peer)
		}
		if len(values) == 0 {
			return place
		}
		value := values[0]
		if values = values[1:]; place == "{x}" {
			return fmt.Sprintf("%#x", value)
		}
		return strconv.FormatInt(int64(value), 10) // a size that has wrapped is clearer as a negative one
	})
	advice, known := refusalAdvice[why]
	switch {
	case !known:
		return fmt.Sprintf("a kernel's call was refused (%s): %s", why, text)
	case !strings.Contains(text, ";"):
		text += "; " + advice[1]
	}
	return fmt.Sprintf("a kernel's call was refused (%s): %s", advice[0], text)
}
