"""Puts, gets, signals, waits and barriers for Triton kernels, toward any peer.

A whole program makes each call, with scalars, and gets whether it has succeeded. After a failure
it only has to return. `team` and `window` come from `handle`. A pointer into this rank's part of
the window names the same place in the peer's.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .. import _abi
from .._errors import NotSupportedError
from .._team import Team
from .._window import Window
from ._link import call, linked

__all__ = ["barrier", "flush", "get", "handle", "linked", "put", "signal", "wait"]

_GE = tl.constexpr("ge")  # Triton takes no bare string as a default


def handle(owner: Team | Window) -> Any:
    """Returns a team or a window as a kernel's argument. Keep it, since making it takes a copy."""
    gpu = owner._rank.memory.gpu
    if gpu is None:
        raise NotSupportedError(
            "Triton's kernels need a transport on a GPU, not on the host device"
        )
    data = bytearray(owner._handle_on(_abi.ANY_STREAM))
    # The types differ, so that a kernel that swaps the two does not compile.
    dtype = torch.int64 if isinstance(owner, Team) else torch.int32
    return torch.frombuffer(data, dtype=dtype).to(f"cuda:{gpu}")


@triton.jit
def _on_window(name: tl.constexpr, team, window, peer, a, b, c):
    tl.static_assert(window.dtype.element_ty == tl.int32, "the second argument is handle(window)")
    return call(name, team, window, peer, a, b, c)


@triton.jit
def _bytes(dst, src, count):
    tl.static_assert(dst.dtype == src.dtype, "dst and src must point to one type")
    return tl.cast(count, tl.int64) * ((dst.dtype.element_ty.primitive_bitwidth + 7) // 8)


@triton.jit
def put(team, window, peer, dst, src, count):
    """Copies `count` elements from any memory to the peer. On return `src` may be reused.

    The peer sees them once it sees a later signal of this program, or after a flush or barrier.
    """
    return _on_window("put", team, window, peer, dst, src, _bytes(dst, src, count))


@triton.jit
def get(team, window, peer, dst, src, count):
    """Copies `count` elements from the peer to any memory. On return they are there."""
    return _on_window("get", team, window, peer, dst, src, _bytes(dst, src, count))


@triton.jit
def signal(team, window, peer, flag, value, add: tl.constexpr = False):
    """Sets an int64 at the peer, behind the program's earlier puts. Many ranks may add to one."""
    tl.static_assert(flag.dtype.element_ty == tl.int64, "a flag is an int64")
    return _on_window("signal", team, window, peer, flag, value, add)


@tl.core.builtin
def _number_of(compare, _semantic=None):
    return _abi.enum("comparison", _abi.COMPARES, compare.value)


@triton.jit
def wait(team, flag, value, compare: tl.constexpr = _GE):
    """Waits until an int64 of this rank is "ge", "gt", "le", "lt", "eq" or "ne" to the value."""
    tl.static_assert(flag.dtype.element_ty == tl.int64, "a flag is an int64")
    return call("wait", team, flag, value, _number_of(compare))


@triton.jit
def flush(team):
    """Waits until the program's puts and signals are visible at their peers."""
    return call("flush", team)


@triton.jit
def barrier(team, id=0):
    """Waits for one program of every member, and then sees all that those did before."""
    return call("barrier", team, id)
