// The messages of one channel to a network peer, as a stream of bytes.
//
// A message is a head, which gives its length, and then its data, padded to kAlign. The stream runs
// round a ring of pages. The sender cuts it into steps, none of which crosses a page. It copies a
// step into a slot of its queue, writes that to the ring, and then advances the page's count. The
// receiver waits for the count, reads the step, and returns credit.
//
// Only the counts and the credit must be resident, so a channel that holds no message needs no
// memory. Rings says where the receiver finds a page.
#pragma once

#include <multipeer/detail/packets.cuh>

namespace multipeer::detail {

// A message of up to a word shares one vector with its length.
constexpr uint32_t kWordBytes = 8;
// A small message never crosses a page, so that `forward` can turn it into packets. A message that
// leaves less than this in its page is padded to the page's end.
constexpr uint32_t kSmallRoom = kAlign + kMaxPacketBytes;

// Where a message's data starts. A large one is aligned as in a staging ring.
MULTIPEER_FN uint32_t head_bytes(size_t bytes) {
  return is_staged(bytes) ? kAlign : bytes > kWordBytes ? sizeof(Vector) : kWordBytes;
}

// One step of a message, which the leader describes to its group.
struct StreamStep {
  const char* src;
  char* dst;
  size_t at;  // the step's offset in its message
  uint32_t bytes;
  bool receives, last;
};

// Where one end of a stream stands. It takes the place of a Cursor.
struct alignas(64) StreamCursor {
  uint32_t no_lines;
  uint32_t lap_count;  // what each page had counted when this lap of the ring began
  uint32_t messages;
  StagingCursor ring;
  StreamStep step;
};

static_assert(sizeof(StreamCursor) == sizeof(Cursor));

// One end of a stream, for one message. One thread uses it. Each step goes through
//
//   await(step)   which may wait for the peer
//   open(step)    which may take a slot, and waits only for the queue's consumer
//   close(step)   or abandon(), which gives the slot back
//
// So no slot is held during a wait for a peer, and the wait for a slot always ends.
template <bool kSends>
class StreamEnd {
 public:
  MULTIPEER_FN StreamEnd(const ChannelData& channel, size_t bytes)
      : channel_(channel), bytes_(bytes), head_(head_bytes(bytes)) {}

  MULTIPEER_FN static StreamCursor* saved(const ChannelData& channel) {
    return reinterpret_cast<StreamCursor*>(kSends ? &channel.state()->send
                                                  : &channel.state()->recv);
  }

  // Reads the cursor. It comes before all other calls.
  MULTIPEER_FN void start() {
    const StreamCursor* cursor = saved(channel_);
    ring_ = cursor->ring, lap_count_ = cursor->lap_count, messages_ = cursor->messages;
    page_ = ring_.offset / page_bytes(), in_page_ = ring_.offset % page_bytes();
    arrived_ = lap_count_, rings_ = path().remote->rings;
  }

  MULTIPEER_FN size_t at() const { return at_; }
  MULTIPEER_FN size_t left() const { return bytes_ - at_; }
  MULTIPEER_FN bool finished() const { return (head_ == 0) & (at_ == bytes_); }

  // The longest step that may come next. Steps are no longer than those of a staging ring, so the
  // argument of ExchangeRoute holds for a cycle of both.
  MULTIPEER_FN uint32_t span() const {
    if (!is_staged(bytes_)) return static_cast<uint32_t>(bytes_);
    const uint32_t room = least(page_bytes() - in_page_, path().listed_queue().slot_bytes) - head_;
    return static_cast<uint32_t>(
        least<size_t>(least(room, channel_.shape.staging_bytes / 4), bytes_ - at_));
  }

  // Waits until the ring has room for a step (sender), or holds it (receiver).
  MULTIPEER_FN bool await(uint32_t step) {
    if (kSends) {
      if (head_ != 0 && is_attached() && box()->peer_ring == 0 && !attach(channel_)) return false;
      const uint32_t mark = ring_.mark + round_up(head_ + step, kAlign) - ring_bytes();
      return reached(ring_.known, mark) ||
             await_counter(channel_.watch, Wait::staging_room, channel_.index, &box()->credit, mark,
                           ring_.known);
    }
    if (head_ != 0) {
      if (!holds(head_) &&
          !await_count(head_, {Wait::packet, channel_.index, messages_ + uint64_t{1}, messages_}))
        return false;
      if (holds(head_ + step)) return true;
      // If the message is shorter than expected, the rest of the step will never come.
      const bool matches = open(0) != nullptr;
      abandon();
      if (!matches) return false;
    }
    return holds(head_ + step) ||
           await_count(head_ + step, {Wait::staging_data, channel_.index, at_ + step, at_});
  }

  // Waits for the next message, and returns its length. It takes the place of all other calls.
  MULTIPEER_FN Seen<uint64_t> await_length() {
    const bool came =
        await_count(kWordBytes, {Wait::packet, channel_.index, messages_ + uint64_t{1}, messages_});
    const char* head = came ? locate(kWordBytes) : nullptr;
    const uint64_t length = head ? load<uint64_t>(head) : 0;
    abandon();
    return {length, head != nullptr};
  }

  // Waits for the next message, and expects its length from now on. It follows start.
  MULTIPEER_FN bool adopt_length() {
    const Seen<uint64_t> length = await_length();
    bytes_ = length.value, head_ = head_bytes(bytes_);
    return length.ok;
  }

  // Whether the ring has room for the whole message now. It takes the place of all other calls.
  MULTIPEER_FN bool has_room() const {
    const uint32_t end = ring_.mark + round_up(head_ + static_cast<uint32_t>(bytes_), kAlign);
    return reached(ring_.known, end - ring_bytes()) ||
           reached(load_relaxed(&box()->credit), end - ring_bytes());
  }

  // Returns where a step's data belongs (sender) or lies (receiver), or null if the rank has
  // failed.
  MULTIPEER_FN char* open(uint32_t step) {
    char* bytes = kSends ? take_slot(Slot::kToSend) : locate(head_ + step);
    if (bytes == nullptr || head_ == 0) return bytes;
    if (kSends) {
      store<uint64_t>(bytes, bytes_);
      return bytes + head_;
    }
    const Vector head = load<Vector>(bytes);
    first_word_ = head.high;
    if (head.low == bytes_) return bytes + head_;
    fail(channel_.watch.rank, Code::mismatch, channel_.watch.peer,
         {Wait::packet, channel_.index, bytes_, head.low});
    return nullptr;
  }

  // The data of a message of up to a word, once its step is open.
  MULTIPEER_FN uint64_t first_word() const { return first_word_; }

  // Ends a step, after a barrier that follows the group's accesses to it.
  MULTIPEER_FN bool close(uint32_t step) {
    if (kSends) {
      const Request write = Request::transfer(Opcode::write, in_ring(), slot_.at(), head_ + step);
      const bool ok = post_step(write, step);
      abandon();
      return ok;
    }
    abandon();
    const uint32_t taken = extent(step);
    // The release keeps the proxy from lending the page again while the group still reads it.
    if (rings_ == Rings::lent) store_release(&words()->taken, count(taken));
    advance(step, taken);
    if (!reached(ring_.mark, ring_.reported + channel_.shape.staging_lag())) return true;
    const CounterStep credit{offset_of(&box()->credit), ring_.reported, ring_.mark};
    ring_.reported = ring_.mark;
    return advance_counter(path(), credit);
  }

  MULTIPEER_FN void abandon() { slot_.give_back(); }

  // Replaces open and close for a message of up to a word, which needs no slot.
  MULTIPEER_FN bool send_word(uint64_t word) {
    const Vector head{bytes_, word};
    return post_step(
        Request::write_inline(in_ring(), reinterpret_cast<const char*>(&head), sizeof(head)),
        static_cast<uint32_t>(bytes_));
  }

  // Saves the cursor for the next message, before the call's last barrier.
  MULTIPEER_FN void commit() const {
    StreamCursor* cursor = saved(channel_);
    cursor->ring = ring_, cursor->lap_count = lap_count_, cursor->messages = messages_ + 1;
  }

 protected:
  ChannelData channel_;
  size_t bytes_, at_ = 0;
  uint32_t head_;  // the bytes before the next step's data; 0 after the first step

 private:
  MULTIPEER_FN QueuePath path() const { return channel_.queue_path(); }
  MULTIPEER_FN uint32_t page_bytes() const { return channel_.shape.page_bytes(); }
  MULTIPEER_FN uint32_t ring_bytes() const { return channel_.shape.pages() * page_bytes(); }
  MULTIPEER_FN StreamBox* box() const {
    return channel_.shape.stream_box(channel_.entry.inbox, channel_.index);
  }
  MULTIPEER_FN PageWords* words() const { return reinterpret_cast<PageWords*>(box() + 1) + page_; }
  MULTIPEER_FN size_t offset_of(const void* word) const {
    return address(word) - address(channel_.entry.inbox);
  }
  MULTIPEER_FN size_t ring_offset() const {
    return channel_.shape.ring_offset(channel_.index) + ring_.offset;
  }
  MULTIPEER_FN bool is_attached() const { return rings_ == Rings::attached; }
  MULTIPEER_FN Address in_ring() const {
    if (is_attached()) return {box()->peer_ring + ring_.offset, box()->peer_key};
    return path().in_inbox(path().listed_queue(), ring_offset());
  }

  // Asks for the channel's ring at the peer. The acquire of the completion covers the answer.
  static MULTIPEER_COLD bool attach(ChannelData to) {
    const QueuePath path = to.queue_path();
    const Address channel{to.index, path.remote->fetch_key};
    if (!ask_proxy(to.watch, &path.listed_queue(), Opcode::attach, channel)) return false;
    if (to.shape.stream_box(to.entry.inbox, to.index)->peer_ring != 0) return true;
    // The peer has closed the space.
    fail(to.watch.rank, Code::network, to.watch.peer, {Wait::staging_room, to.index, 0, 0});
    return false;
  }

  // The page's count once it holds so many bytes from here on.
  MULTIPEER_FN uint32_t count(uint32_t bytes) const { return lap_count_ + in_page_ + bytes; }
  MULTIPEER_FN bool holds(uint32_t bytes) const {
    return reached(static_cast<uint32_t>(arrived_), count(bytes));
  }

  // The room that a step takes in the ring.
  MULTIPEER_FN uint32_t extent(uint32_t step) const {
    const uint32_t used = round_up(head_ + step, kAlign), left = page_bytes() - in_page_;
    return at_ + step == bytes_ && left - used < kSmallRoom ? left : used;
  }

  MULTIPEER_FN void advance(uint32_t step, uint32_t extent) {
    at_ += step, head_ = 0;
    ring_.mark += extent, ring_.offset += extent, in_page_ += extent;
    if (in_page_ != page_bytes()) return;
    in_page_ = 0;
    if (++page_ == channel_.shape.pages()) page_ = ring_.offset = 0, lap_count_ += page_bytes();
    arrived_ = lap_count_;
  }

  // The acquire makes the counted bytes visible. The same load gives the lent page, which the proxy
  // does not change while it holds bytes that this end has not taken.
  MULTIPEER_FN bool await_count(uint32_t bytes, Awaited what) {
    for (Spin spin;;) {
      arrived_ = load_acquire(&words()->arrived);
      if (holds(bytes)) return true;
      if (!spin.again(channel_.watch, what)) return false;
    }
  }

  MULTIPEER_FN char* take_slot(Slot::Use use) {
    return slot_.take(channel_.watch, use == Slot::kToSend ? path().queue() : path().listed_queue(),
                      use);
  }

  // Returns the next bytes of the ring, which have arrived, in memory that kernels can read.
  MULTIPEER_FN char* locate(uint32_t bytes) {
    if (rings_ == Rings::resident) return channel_.entry.inbox + ring_offset();
    // The proxy wrote that address before the sender knew of the ring, so the count's acquire
    // covers it.
    if (is_attached() && box()->own_ring) return box()->own_ring + ring_.offset;
    if (const uint64_t lent = arrived_ >> 32; rings_ == Rings::lent && lent != 0)
      return reinterpret_cast<char*>(lent * kMaxPageBytes + in_page_);
    char* slot = take_slot(Slot::kToFetch);
    if (slot == nullptr) return nullptr;
    const Address from{ring_offset(), path().remote->fetch_key};
    const uint64_t mark = post_fetch(path(), from, slot_.at(), bytes);
    if (mark == 0) return nullptr;
    slot_.busy_until(mark);
    return await_completion(channel_.watch, &path().listed_queue(), mark) ? slot : nullptr;
  }

  MULTIPEER_FN bool post_step(const Request& write, uint32_t step) {
    const uint32_t sent = extent(step);
    const uint64_t mark =
        write_and_count(path(), write, {offset_of(&words()->arrived), count(0), count(sent)});
    slot_.busy_until(mark);
    advance(step, sent);
    return mark != 0;
  }

  StagingCursor ring_;
  uint32_t lap_count_, messages_, page_, in_page_;
  uint64_t arrived_;  // the page's word, as last read
  uint64_t first_word_;
  Rings rings_;
  Slot slot_;
};

// One thread sends a message of up to a word.
MULTIPEER_OUTLINE bool send_word(ChannelData to, uint64_t word, uint32_t bytes) {
  StreamEnd<true> end(to, bytes);
  end.start();
  if (!end.await(bytes) || !end.send_word(word)) return false;
  end.commit();
  return true;
}

MULTIPEER_OUTLINE Seen<uint64_t> recv_word(ChannelData from, uint32_t bytes) {
  StreamEnd<false> end(from, bytes);
  end.start();
  if (!end.await(bytes) || !end.open(bytes) || !end.close(bytes)) {
    end.abandon();
    return {0, false};
  }
  end.commit();
  return {end.first_word(), true};
}

// Whether the next message on a queued channel has begun to arrive. It never waits.
MULTIPEER_FN bool stream_has_message(const ChannelData& from) {
  const StreamCursor* cursor = StreamEnd<false>::saved(from);
  const uint32_t page_bytes = from.shape.page_bytes(), offset = cursor->ring.offset;
  const auto* words =
      reinterpret_cast<PageWords*>(from.shape.stream_box(from.entry.inbox, from.index) + 1);
  const uint64_t arrived = load_acquire(&words[offset / page_bytes].arrived);
  return reached(static_cast<uint32_t>(arrived), cursor->lap_count + offset % page_bytes + 1);
}

}  // namespace multipeer::detail
