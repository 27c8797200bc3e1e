package layout

import (
	"testing"
	"unsafe"

	"github.com/multipeer/multipeer/internal/testkit/abitest"
)

func TestTheCompilerAgreesOnQueues(t *testing.T) {
	abitest.Check(t, headers,
		abitest.Struct[Promises]("Promises", "KeepsOrder", "keeps_order", "ShowsResults", "shows_results"),
		abitest.Struct[Remote]("Remote", "Queues", "queues", "Marks", "marks", "QueueCount", "queue_count", "FirstQueue", "first_queue",
			"FetchKey", "fetch_key", "Promises", "promises", "Rings", "rings", "EveryAtomic", "every_atomic", "Inbox", "inbox", "Binding", "binding",
			"Locks", "locks"),
		abitest.Struct[Locks]("Locks", "Address", "address", "Key", "key"),
		abitest.Const("Locks::kCount", AtomicLocks),
		abitest.Const("offsetof(StreamBox, own_ring)", OwnRingOffset),
		abitest.Const("offsetof(StreamBox, peer_ring)", PeerRingOffset),
		abitest.Const("offsetof(StreamBox, peer_key)", PeerRingOffset+8),
		abitest.Struct[FlushMarks]("FlushMarks", "Unflushed", "unflushed"),
		abitest.Const("offsetof(PageWords, taken)", int(unsafe.Offsetof(PageWords{}.Taken))),
		abitest.Const("sizeof(PageWords)", PageWordsBytes),
		enum("Rings", map[string]Rings{"resident": RingsResident, "attached": RingsAttached, "lent": RingsLent}),
		abitest.Const("kSendSlots + 1", QueueSlots),
		abitest.Const("kResultsOffset + 8 * 32", OutboxBytes),
		abitest.Const("kMaxPageBytes", MaxPageBytes),
		abitest.Struct[Queue]("Queue", "Ring", "ring", "Record", "record", "Doorbell", "doorbell", "Completions", "completions",
			"CompletionRecord", "completion_record", "Depth", "depth", "CompletionDepth", "completion_depth",
			"Number", "number", "Rail", "rail", "Promises", "promises", "Shared", "shared", "Slots", "slots",
			"SlotBytes", "slot_bytes", "SlotKey", "slot_key"),
		abitest.Const("kRemoteOffset", RemoteOffset),
		abitest.Const("kMaxRails", MaxRails),
		abitest.Const("kMaxRequestBytes", MaxRequestBytes),
	)
}
