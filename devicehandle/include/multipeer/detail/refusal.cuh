// Refusals: how a call with a bad argument fails the transport, and tells the host what it was.
#pragma once

#include <multipeer/detail/checks.cuh>

namespace multipeer::detail {

// A handle of all zeros was not made by a transport, so it has no host page to report to. Like a
// null pointer, it can only end the kernel with an error.
MULTIPEER_FN void trap_on_empty_handle() {
#if MULTIPEER_CUDA
  __trap();
#else
  fputs("multipeer: a kernel made a call with a Handle that is all zeros\n", stderr);
  __builtin_trap();
#endif
}

template <class... Values>
MULTIPEER_COLD void fail_for_refusal(Watch watch, Code why, const char* text, Values... values) {
  static_assert(sizeof...(Values) <= kRefusalValues, "a refusal has too many values");
  if (watch.timeout_ns & kLenient) return;
  if (!watch.rank) trap_on_empty_handle();
  const Awaited what{Wait::refused, 0, kVersion, static_cast<uint64_t>(why)};
  fail(watch.rank, Code::aborted, watch.peer, what, [&](uint64_t* details) {
    Text copy(details);
    if (kChecking) say_where(copy, watch, why);
    copy.append(text);
    ((*details++ = values), ...);
  });
  (void)watch.failure();
}

// Refuses a call, and returns `why`. Unless the caller is lenient, that fails the transport with
// this rank at fault. Any thread may call it, and every thread of a group should.
//
// `text` describes the call, in at most 448 bytes. The host replaces each {} by the next value,
// each {x} by the next value in hexadecimal, and {peer} by the watch's peer. It appends its usual
// advice for `why`, unless the text has advice of its own after a semicolon:
//
//   return refuse(watch, Code::bad_signal, "wait for signal {} from {peer}", slot);
template <class... Values>
MULTIPEER_FN Code refuse(const Watch& watch, Code why, const char* text, Values... values) {
  fail_for_refusal(watch, why, text, static_cast<uint64_t>(values)...);
  MULTIPEER_ASSUME(why != Code::ok);
  return why;
}

MULTIPEER_FN bool is_refusal(Code code) { return code >= Code::unconnected; }

}  // namespace multipeer::detail
