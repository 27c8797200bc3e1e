"""Streams: the library's own, and those of PyTorch and CuPy."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from ._dlpack import Span
from ._errors import BadArgumentError
from ._library import lib, new
from ._memory import Memory
from ._waiting import poll


class Stream:
    """A queue of work that runs beside all others. Make one with `Transport.new_stream`.

    PyTorch and NumPy do not know of it, so it holds the arrays that its calls use until `sync`.
    """

    def __init__(self, stream: int) -> None:
        self._id = stream
        self._held: list[Span] = []

    def sync(self, timeout: float | None = None) -> None:
        """Waits until the stream is idle, and raises its failure or the transport's.

        After a timeout or Ctrl-C the work goes on.
        """
        held, self._held = self._held, []
        try:
            poll(lambda context: lib.mp_stream_sync(context, self._id), timeout)
        except BaseException:
            self._held += held
            raise


def _cuda_stream(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    address = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(address, int):
        raise TypeError(f"stream is of type {type(stream).__name__}: give a stream or its address")
    return address


class Streams:
    """All streams of one transport, which last as long as it does."""

    def __init__(self, transport: int, memory: Memory) -> None:
        self._transport, self._memory = transport, memory
        self._own: list[Stream] = []
        # Each wrapper, by address, with the object that keeps its stream from being destroyed.
        self._wrapped: dict[int, tuple[Stream, object]] = {}
        self._thread = threading.local()

    def new(self) -> Stream:
        stream = Stream(new(lib.mp_stream_new, self._transport))
        self._own.append(stream)
        return stream

    def _wrap(self, foreign: object) -> Stream:
        address = _cuda_stream(foreign)
        if address not in self._wrapped:
            wrapper = Stream(new(lib.mp_stream_wrap, self._transport, address))
            self._wrapped.setdefault(address, (wrapper, foreign))
        return self._wrapped[address][0]

    def current(self) -> Stream:
        gpu, torch, cupy = self._memory.gpu, sys.modules.get("torch"), sys.modules.get("cupy")
        if gpu is None:
            if not hasattr(self._thread, "stream"):
                self._thread.stream = self.new()
            stream: Stream = self._thread.stream
            return stream
        if torch and torch.cuda.is_initialized():
            return self._wrap(torch.cuda.current_stream(gpu))
        if cupy:
            with cupy.cuda.Device(gpu):
                return self._wrap(cupy.cuda.get_current_stream())
        return self._wrap(0)

    def resolve(self, stream: object) -> Stream:
        if not isinstance(stream, Stream):
            return self.current() if stream is None else self._wrap(stream)
        if stream not in self._own:
            raise BadArgumentError("the stream belongs to another transport")
        return stream

    def queue(self, stream: object, call: Callable[[int], None], *loose: Span) -> None:
        """Makes call(stream). `loose` are those of its arrays that need not lie in a window."""
        chosen = self.resolve(stream)
        blocking = stream is None and self._memory.gpu is None  # as NumPy's own functions are
        try:
            call(chosen._id)
        finally:
            if blocking or chosen is stream:
                chosen._held += [span for span in loose if self._memory.find(span) is None]
        if blocking:
            chosen.sync()

    def note_current(self) -> None:
        """Has the library wait for the current stream too, before it frees memory."""
        if self._memory.gpu is not None:
            self.current()

    def sync_all(self) -> None:
        self.note_current()
        for stream in (*self._own, *(wrapper for wrapper, _ in list(self._wrapped.values()))):
            stream.sync()

    def release(self) -> None:
        """Lets go of the caller's arrays and streams, once the transport has closed."""
        for stream in self._own:
            stream._held.clear()
        self._wrapped.clear()
