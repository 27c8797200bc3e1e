"""The tokens of a mixture-of-experts layer."""

import ctypes
from typing import NamedTuple

from . import _abi
from ._collective import Communicator
from ._dlpack import Buffer, Span
from ._errors import BadArgumentError
from ._library import Function, lib, new
from ._memory import need_bytes
from ._status import Status
from ._waiting import wait
from ._window import Window

# NumPy has no bfloat16 and no FP8, so its rows are given as their bits.
_ROW_TYPES, _FP8_TYPES = ("bfloat16", "uint16"), ("float8_e4m3fn", "uint8")
_SCALED = 128

_FAILED_ROUTING, _UNPAIRED_CALLS = 1, 2


class Routing(NamedTuple):
    """The outcome of a dispatch."""

    status: Status
    """The same on all members. No token has moved after NO_ROOM, or BAD_ARGUMENT for a bad id."""
    sent: int
    received: int
    assignments: int
    needed: int
    """The least capacity that holds this batch."""


def _need_rows(role: str, span: Span, count: int, each: int) -> None:
    """Requires `each` values for each token, in any shape but the transposed one."""
    need_bytes(role, span, count * each * span.itemsize)
    if span.shape == (each, count) and each != count and min(each, count) > 1:
        raise BadArgumentError(f"{role} has shape {span.shape}: give {(count, each)}")


class ExpertBatch:
    """The buffers and the calls of one batch of `Experts`.

    The buffers are windows. `scales` and `weights` hold float32, and `offsets`, `counts`, `rows`
    and `origins` 32-bit integers.
    """

    def __init__(self, communicator: Communicator, batch: int, top_k: int, hidden: int) -> None:
        self._rank, self._submit, self._id = communicator._rank, communicator._submit, batch
        self.top_k, self.hidden = top_k, hidden
        self._dispatched: int | None = None
        self._in_use: list[Span] = []  # until the receive

        size = ctypes.c_size_t()
        lib.mp_experts_handle_bytes(batch, ctypes.byref(size))
        self.handle_bytes = size.value
        """The size of an array in which a dispatch can keep its routing."""

        self._windows: list[Window] = []
        self.received = self._window(lib.mp_experts_received)
        self.scales = self._window(lib.mp_experts_scales)
        self.offsets = self._window(lib.mp_experts_offsets)
        self.counts = self._window(lib.mp_experts_counts)
        self.rows = self._window(lib.mp_experts_rows)
        self.weights = self._window(lib.mp_experts_weights)
        self.origins = self._window(lib.mp_experts_origins)
        self.outputs = self._window(lib.mp_experts_outputs)
        self._routing = self._window(lib.mp_experts_routing)

    def _window(self, find: Function) -> Window:
        self._windows.append(Window(self._rank, find(self._id))._indexed())
        return self._windows[-1]

    def _handle(self, handle: Buffer | None) -> list[Span]:
        if handle is None:
            return []
        span = self._rank.memory.output("handle", handle)
        need_bytes("handle", span, self.handle_bytes)
        return [span]

    def dispatch(
        self,
        tokens: Buffer,
        ids: Buffer | None = None,
        weights: Buffer | None = None,
        *,
        fp8: bool = False,
        scales: Buffer | None = None,
        handle: Buffer | None = None,
        send_only: bool = False,
        stream: object = None,
    ) -> None:
        """Sends rows, which may be none, to the ranks of their experts.

        Each row has top_k int64 in `ids`, where -1 masks a choice, and top_k float32 in `weights`.
        The routing is kept in `handle`, or else in the batch. With no ids and no weights, the rows
        follow the routing that is kept there.

        `fp8` casts rows of bfloat16 on the way. Rows that are FP8 already come with `scales`: a
        float32 for each 128 values. `send_only` leaves the rest of the call to `receive`.
        """
        if (ids is None) != (weights is None):
            raise BadArgumentError("give both ids and weights, or neither to keep the routing")
        memory, kept = self._rank.memory, self._handle(handle)
        rows = memory.input("tokens", tokens, *(_ROW_TYPES if scales is None else _FP8_TYPES))
        if rows.shape[1:] != (self.hidden,):
            raise BadArgumentError(f"tokens has shape {rows.shape}: give (n, {self.hidden})")
        count, spans = rows.shape[0], [rows, *kept]
        args = _abi.Tokens(rows=rows.ptr, count=count, routed=ids is None, send_only=send_only)
        args.format = args.FP8 if scales is not None else args.CAST_TO_FP8 if fp8 else args.BF16
        args.handle = kept[0].ptr if kept else None
        for role, array, dtype, each in (
            ("ids", ids, "int64", self.top_k),
            ("weights", weights, "float32", self.top_k),
            ("scales", scales, "float32", self.hidden // _SCALED),
        ):
            if array is not None:
                spans.append(memory.input(role, array, dtype))
                _need_rows(role, spans[-1], count, each)
                setattr(args, role, spans[-1].ptr)
        self._call(lib.mp_experts_dispatch_with, args, stream, spans)
        if not kept:
            self._dispatched = count

    def combine(
        self,
        dst: Buffer,
        *,
        handle: Buffer | None = None,
        weighted: bool = True,
        weights: Buffer | None = None,
        send_only: bool = False,
        stream: object = None,
    ) -> None:
        """Writes a row of dst for each token of the handle's dispatch, or else of the last one.

        An array in `weights` gets, for each choice, what the window `weights` now holds at its
        expert. `send_only` leaves the rest of the call to `receive`.
        """
        memory, kept = self._rank.memory, self._handle(handle)
        to = memory.output("dst", dst, *_ROW_TYPES)
        count = to.nbytes // (2 * self.hidden) if kept else self._dispatched
        if count is None:
            raise BadArgumentError("nothing has been dispatched")
        need_bytes("dst", to, 2 * count * self.hidden)
        args = _abi.Sums(rows=to.ptr, count=count, unweighted=not weighted, send_only=send_only)
        args.handle, spans = kept[0].ptr if kept else None, [to, *kept]
        if weights is not None:
            spans.append(memory.output("weights", weights, "float32"))
            _need_rows("weights", spans[-1], count, self.top_k)
            args.weights = spans[-1].ptr or self.rows.ptr  # an empty array may have no address
        self._call(lib.mp_experts_combine_with, args, stream, spans)

    def _call(
        self, function: Function, args: _abi.Tokens | _abi.Sums, stream: object, spans: list[Span]
    ) -> None:
        self._submit(stream, lambda s: function(self._id, s, ctypes.byref(args)), *spans)
        self._in_use = spans if args.send_only else []

    def receive(self, *, stream: object = None) -> None:
        """Ends the batch's dispatch or combine that was `send_only`."""
        self._submit(stream, lambda s: lib.mp_experts_receive(self._id, s), *self._in_use)
        self._in_use = []

    def routing(self, *, stream: object = None) -> Routing:
        """Waits for the stream, and returns the outcome of the last dispatch."""
        self._rank.streams.resolve(stream).sync()
        raw = _abi.Routing()
        lib.mp_device_read(self._rank.id, ctypes.byref(raw), self._routing.ptr, ctypes.sizeof(raw))
        return Routing(Status(raw.status), raw.sent, raw.received, raw.assignments, raw.needed)


class Experts(ExpertBatch):
    """Moves tokens to their experts and back. A row is `hidden` values.

    1. `dispatch` fills `received`, `offsets` and `rows`.
    2. Your kernels run local expert i on assignments offsets[i] to offsets[i + 1] - 1. Assignment
       a takes received[rows[a]], and gives outputs[a] in bfloat16.
    3. `combine` sums each token's outputs by their weights.

    The layer is its own first batch. For autograd, see `multipeer.torch.experts`.
    """

    def __init__(
        self,
        communicator: Communicator,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        tokens: int,
        capacity: int = 0,
        grouped: bool = False,
        alignment: int = 1,
        batches: int = 1,
        blocks: int = 0,
        allow_failed_routing: bool = False,
        allow_unpaired_calls: bool = False,
    ) -> None:
        """Makes the layer's buffers. It is collective over the communicator's members.

        `experts` counts those of all members, `tokens` is the most that a rank gives to one
        dispatch, and `capacity` the most assignments to one rank's experts. `grouped` gives each
        assignment its own row of `received`, and pads each expert's to a multiple of `alignment`.
        That many `batches` can be in flight, and a call uses at most that many `blocks`.

        A batch that exceeds the capacity, or has an id that is no expert's, fails the transport.
        With `allow_failed_routing` it does not, and the caller must ask for `routing()`. Likewise
        each dispatch is followed by one combine, unless `allow_unpaired_calls` is set.
        """
        options = _abi.ExpertOptions(
            experts=experts,
            top_k=top_k,
            hidden=hidden,
            tokens=tokens,
            capacity=capacity,
            grouped=grouped,
            alignment=alignment,
            batches=batches,
            blocks=blocks,
        )
        layer = wait(
            lambda context: new(
                lib.mp_experts_new, context, communicator._id, ctypes.byref(options)
            )
        )
        allowed = _FAILED_ROUTING * allow_failed_routing + _UNPAIRED_CALLS * allow_unpaired_calls
        lib.mp_experts_allow(layer, allowed)
        super().__init__(communicator, layer, top_k, hidden)
        self.grouped = grouped
        self._others = [
            ExpertBatch(communicator, new(lib.mp_experts_batch, layer, i), top_k, hidden)
            for i in range(1, batches)
        ]

        first, count = ctypes.c_int(), ctypes.c_int()
        lib.mp_experts_local(layer, ctypes.byref(first), ctypes.byref(count))
        self.local = range(first.value, first.value + count.value)
        """This rank's experts."""

    @property
    def batches(self) -> list[ExpertBatch]:
        return [self, *self._others]

    def close(self) -> None:
        """Frees the buffers, as closing the transport does. It is collective.

        No array of them may be left.
        """
        self._rank.streams.note_current()
        wait(lambda context: lib.mp_experts_close(context, self._id))
        for batch in self.batches:
            for window in batch._windows:
                self._rank.memory.remove(window._id)
