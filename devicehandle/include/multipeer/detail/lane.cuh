// What the protocols need to know of a peer, and of one channel to it.
#pragma once

#include <multipeer/detail/watch.cuh>

namespace multipeer::detail {

struct Link {
  Code status;  // unless it is ok, nothing else here may be used
  Watch watch;
  Shape shape;
  PeerEntry entry;
};

struct Lane : Link {
  uint32_t channel;

  MULTIPEER_FN Mailbox* here() const { return shape.mailbox(entry.inbox, channel); }
  MULTIPEER_FN Mailbox* there() const { return shape.mailbox(entry.outbox, channel); }
  MULTIPEER_FN ChannelState* state() const { return shape.channel_state(entry.state, channel); }

  // Makes the channel's next message carry a fence, so that it cannot overtake this call.
  template <class Group>
  MULTIPEER_FN void mark_unfenced(const Group& group) const {
    if (group.is_leader()) store_local(&state()->send.packets.unfenced, 1);
  }
};

}  // namespace multipeer::detail
