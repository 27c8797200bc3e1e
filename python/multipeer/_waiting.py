"""Calls that wait, and that Ctrl-C ends.

Python runs signal handlers on its main thread, and only while that is outside the library.
"""

import _thread
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ._abi import NO_TIMEOUT
from ._errors import BadArgumentError, DeadlineError
from ._library import lib, new

T = TypeVar("T")

# The longest that a signal waits for its handler, in seconds.
_POLL_SECONDS = 0.1


def nanoseconds(seconds: float | None) -> int:
    if seconds is None or seconds == math.inf:
        return NO_TIMEOUT
    if not seconds >= 0:
        raise BadArgumentError(f"a timeout of {seconds} s: give 0 or more")
    return math.ceil(seconds * 1e9)


@contextlib.contextmanager
def _context(timeout: float | None) -> Iterator[int]:
    context = new(lib.mp_context_new, nanoseconds(timeout))
    try:
        yield context
    finally:
        lib.mp_context_free(context)


def wait(
    call: Callable[[int], T],
    timeout: float | None = None,
    cancel: Callable[[int], None] | None = None,
) -> T:
    """Returns call(context). An exception from a signal handler cancels the context.

    A call that heeds no context needs its own way to cancel.
    """
    with _context(timeout) as context:
        if threading.current_thread() is not threading.main_thread():
            return call(context)
        results: list[T] = []
        errors: list[BaseException] = []
        # Event.wait and Thread.start are written in Python, so a KeyboardInterrupt inside either
        # can leave its lock broken. A bare lock and a bare thread cannot be interrupted halfway.
        running = threading.Lock()
        running.acquire()

        def work() -> None:
            try:
                results.append(call(context))
            except BaseException as error:
                errors.append(error)
            running.release()

        def finish() -> None:
            while not (results or errors):
                running.acquire(timeout=_POLL_SECONDS)

        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler
            return call(context)
        try:
            finish()
        except BaseException:
            (cancel or lib.mp_context_cancel)(context)
            finish()
            raise
        if errors:
            raise errors.pop()  # one that stayed would form a cycle, and hold the caller's arrays
        return results[0]


def poll(call: Callable[[int], None], timeout: float | None) -> None:
    """Does what `wait` does, for a call that can be cut short and repeated. It needs no thread."""
    end = math.inf if nanoseconds(timeout) == NO_TIMEOUT else time.monotonic() + (timeout or 0)
    while True:
        start = time.monotonic()
        try:
            with _context(min(max(end - start, 0), _POLL_SECONDS)) as context:
                return call(context)
        except DeadlineError:
            # Go on only if this poll's own short timeout has ended, and the caller's has not.
            if not start + _POLL_SECONDS <= time.monotonic() < end:
                raise
