"""Arguments that kernels take by value."""

import ctypes
import importlib
from typing import Any

from ._library import Function


class Handle(bytes):
    """The bytes of a multipeer::Handle, multipeer::Window or collective::Communicator."""

    def numpy(self) -> Any:
        """Returns a NumPy array of one element, which CuPy passes to a kernel by value."""
        return importlib.import_module("numpy").frombuffer(self, f"V{len(self)}")


def fetch(function: Function, owner: int, size: int) -> Handle:
    room = ctypes.create_string_buffer(size)
    function(owner, room, size)
    return Handle(room.raw)
