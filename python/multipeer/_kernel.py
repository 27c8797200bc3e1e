"""Kernels from source, for a GPU or the host device."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

from . import _abi
from ._collective import Communicator
from ._config import int_array
from ._dlpack import Span
from ._errors import BadArgumentError
from ._library import lib, new
from ._rank import Rank
from ._team import Team
from ._window import Window


def _dim3(role: str, dims: int | Sequence[int]) -> "ctypes.Array[ctypes.c_int]":
    listed = list(dims) if isinstance(dims, Sequence) else [dims]
    if not 1 <= len(listed) <= 3:
        raise BadArgumentError(f"{role} has {len(listed)} dimensions: give one to three")
    return int_array([*listed, 1, 1][:3])


def _by_value(role: str, arg: Any) -> bytes:
    if isinstance(arg, Team):
        return arg.device_handle()
    if isinstance(arg, Window | Communicator):
        return arg.handle()
    if arg is None:
        return bytes(8)
    if isinstance(arg, bool):
        return struct.pack("?", arg)
    if isinstance(arg, int):
        return bytes(_abi.exact(ctypes.c_int64 if arg < 0 else ctypes.c_uint64, arg))
    if isinstance(arg, float):
        return struct.pack("d", arg)
    try:
        return memoryview(arg).tobytes()
    except TypeError:
        raise TypeError(f"{role} is of type {type(arg).__name__}, which no kernel takes") from None


def _remedy(refusal: str, args: Sequence[Any]) -> str:
    """Says how to narrow a number that was too wide. Only the library knows the parameters."""
    for number, arg in enumerate(args, 1):
        if isinstance(arg, int | float) and f"argument {number} has 8 bytes" in refusal:
            name = "int" if isinstance(arg, int) else "float"
            return (
                f", such as numpy.{name}32({arg}) or ctypes.c_{name}({arg}) for a kernel's {name}"
            )
    return ""


class Kernel:
    """One `extern "C" __global__` function of a module."""

    def __init__(self, rank: Rank, kernel: int) -> None:
        self._rank, self._id = rank, kernel

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: Any,
        shared_memory: int = 0,
        resident: bool = False,
        stream: object = None,
    ) -> None:
        """Queues the kernel. `resident` refuses a grid whose blocks cannot all run at once.

        A team, window or communicator arrives as its handle, an array or None as a pointer, an int
        as 64 bits and a float as a double. Bytes, and scalars of NumPy or ctypes, stay as they are.
        """
        values: list[bytes] = []
        loose: list[Span] = []
        for number, arg in enumerate(args, 1):
            if hasattr(arg, "__dlpack__"):
                loose.append(self._rank.memory.input(f"argument {number}", arg))
                arg = loose[-1].ptr
            values.append(_by_value(f"argument {number}", arg))
        config = _abi.LaunchConfig(
            grid=_dim3("grid", grid),
            block=_dim3("block", block),
            shared_memory=shared_memory,
            resident=resident,
        )
        count = len(values)
        launch = (
            ctypes.byref(config),
            (ctypes.c_char_p * count)(*values),
            (ctypes.c_size_t * count)(*map(len, values)),
            count,
        )
        try:
            self._rank.streams.queue(
                stream, lambda s: lib.mp_stream_launch(s, self._id, *launch), *loose
            )
        except BadArgumentError as refusal:
            refusal.args = (f"{refusal}{_remedy(str(refusal), args)}",)
            raise


class Module:
    """Compiled source. See `Transport.compile`."""

    def __init__(self, rank: Rank, module: int) -> None:
        self._rank, self._id = rank, module

    def kernel(self, name: str) -> Kernel:
        return Kernel(self._rank, new(lib.mp_module_kernel, self._id, name.encode()))

    def close(self) -> None:
        """Unloads the code. It may be left to the transport's end."""
        lib.mp_module_close(self._id)
