"""The transport: a rank's connections to all its peers."""

import atexit
import contextlib
import ctypes
import importlib
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _abi, _bootstrap
from ._config import Config, to_struct
from ._dlpack import Buffer
from ._errors import BadArgumentError, ClosedError, Error
from ._kernel import Module
from ._library import lib, new, text
from ._rank import Rank
from ._stream import Stream
from ._team import Team
from ._waiting import wait
from ._window import Window

if TYPE_CHECKING:
    from typing_extensions import Unpack

_open: set["Transport"] = set()


@atexit.register
def _close_all() -> None:
    """Closes open transports at exit. The exit status is 1 if a call's output may be wrong."""
    bad_output = False
    for transport in () if lib.forked else list(_open):
        try:
            transport.close()
        except Error as error:
            print(f"multipeer: {error}", file=sys.stderr)
            bad_output |= transport not in _open
    if bad_output:
        # An exception here would not change the exit status, and a later handler might save the
        # wrong output.
        for file in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
        os._exit(1)


class Transport:
    """A rank's connections to all its peers. Each `from_` method is collective, and makes one.

    At the end of a `with` block it waits for its streams, raises any failure, and closes. An
    exception in the block fails the transport on all ranks instead, so that none is left waiting.
    """

    def __init__(self, transport: int) -> None:
        self._id, self._rank = transport, Rank(transport)
        self._failure_handled = False
        self.world = Team(self._rank, lib.mp_transport_world(transport))
        self.rank, self.size = self.world.rank, self.world.size
        self.gpu = self._rank.memory.gpu
        """The GPU's ordinal, or None on the host device."""
        self.nvl_rank: int = lib.mp_transport_nvl_rank(transport)
        self.nvl_size: int = lib.mp_transport_nvl_size(transport)
        self.channels: int = lib.mp_transport_channels(transport)
        self.signals: int = lib.mp_transport_signals(transport)
        self.barriers: int = lib.mp_transport_barriers(transport)
        self.buffered_bytes: int = lib.mp_transport_buffered_bytes(transport)
        """The longest message that can be sent with no receiver."""
        _open.add(self)

    @staticmethod
    def from_env(**config: "Unpack[Config]") -> "Transport":
        """Meets through the launcher: torchrun, mpirun, mpiexec, srun or multipeer run."""
        return _connect(_bootstrap.from_env, config)

    @staticmethod
    def from_all_gather(
        rank: int, size: int, all_gather: _bootstrap.AllGather, **config: "Unpack[Config]"
    ) -> "Transport":
        """Meets through one call of a function that returns every rank's bytes, as in mpi4py."""
        return _connect(lambda t: _bootstrap.from_all_gather(rank, size, all_gather, t), config)

    @staticmethod
    def from_process_group(group: Any = None, **config: "Unpack[Config]") -> "Transport":
        """Connects the ranks of a group of torch.distributed, by default of all.

        Once PyTorch has chosen a GPU, that is the default for `gpu`.
        """
        torch, dist = map(importlib.import_module, ("torch", "torch.distributed"))
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        if config.get("gpu") is None and torch.cuda.is_initialized():
            config["gpu"] = torch.cuda.current_device()

        def all_gather(mine: bytes) -> list[bytes]:
            pieces = [b""] * size
            dist.all_gather_object(pieces, mine, group)
            return pieces

        return Transport.from_all_gather(rank, size, all_gather, **config)

    @staticmethod
    def join(ticket: str, rank: int | None = None, **config: "Unpack[Config]") -> "Transport":
        """Waits until the running job that gave the ticket calls `grow`. It needs no launcher."""
        settings, made = to_struct(config), ctypes.c_uint64()
        args = ticket.encode(), -1 if rank is None else rank, ctypes.byref(settings)
        wait(lambda context: lib.mp_transport_join(context, *args, ctypes.byref(made)))
        return Transport(made.value)

    def __enter__(self) -> "Transport":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self not in _open or lib.forked:
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        try:
            if error is None and not self._failure_handled:
                self._rank.streams.sync_all()
                self.check()
        except BaseException as late:
            error = late
            raise
        finally:
            if error is not None:
                self.abort(repr(error))
            self.close()

    def close(self) -> None:
        """Ends the waits of this rank's kernels, and frees all but the memory of live arrays.

        It is not collective, and may be repeated. It takes twelve seconds at most, or up to the
        timeout while a peer is cut off or stopped; an abort or Ctrl-C ends that wait. It raises a
        failure that nothing has raised yet, if that may have made this rank's output wrong.
        """
        if self not in _open:
            return
        with contextlib.suppress(Error):  # a failed GPU refuses even this
            self._rank.streams.note_current()
        try:
            wait(lambda _: lib.mp_transport_close(self._id), cancel=lambda _: self._hurry())
        finally:
            if not lib.forked and lib.mp_transport_rank(self._id) < 0:
                _open.discard(self)
                self._rank.streams.release()
                self._rank.memory.registered.clear()

    def _hurry(self) -> None:
        with contextlib.suppress(ClosedError):
            lib.mp_transport_hurry(self._id)

    def check(self) -> None:
        """Raises the transport's failure, if it has one. It waits for no stream."""
        lib.mp_transport_err(self._id)

    def abort(self, reason: str) -> None:
        """Fails the transport on all ranks, with this one at fault."""
        lib.mp_transport_abort(self._id, reason.encode(errors="replace"))
        self._failure_handled = True

    def shrink(self, at_least: int) -> tuple["Transport", list[int]]:
        """Returns a transport of the ranks that call it, and their old numbers. Close both."""
        made, survivors = ctypes.c_uint64(), (ctypes.c_int * self.size)()
        args = self._id, at_least, ctypes.byref(made), survivors
        wait(lambda context: lib.mp_transport_shrink(context, *args))
        self._failure_handled = True
        shrunk = Transport(made.value)
        return shrunk, survivors[: shrunk.size]

    def ticket(self) -> str:
        """Returns what a process needs for `Transport.join`. It holds a secret."""
        ticket = ctypes.create_string_buffer(128)
        lib.mp_transport_ticket(self._id, ticket)
        return ticket.value.decode()

    def joiners(self) -> int:
        """Returns how many processes wait in `Transport.join`. It is collective."""
        count = ctypes.c_int()
        wait(lambda context: lib.mp_transport_joiners(context, self._id, ctypes.byref(count)))
        return count.value

    def grow(self, count: int) -> "Transport":
        """Returns a transport of all ranks and so many joiners. Both work until they are closed."""
        world, made = lib.mp_transport_world(self._id), ctypes.c_uint64()
        wait(lambda context: lib.mp_team_grow(context, world, count, ctypes.byref(made)))
        return Transport(made.value)

    def inspect(self) -> dict[str, Any]:
        """Returns what this rank's kernels wait for, and its counters. It waits for nothing."""
        report = ctypes.c_char_p()
        lib.mp_transport_inspect(self._id, ctypes.byref(report))
        snapshot: dict[str, Any] = json.loads(text(report.value))
        ctypes.CDLL(None).free(report)
        return snapshot

    def type(self, peer: int) -> str:
        """Returns the transport to a peer: self, nvl, ibgda, verbs or tcp."""
        return text(lib.mp_transport_type(self._id, peer))

    def link(self, peer: int) -> str:
        """Returns what carries the bytes to a peer."""
        return text(lib.mp_transport_link(self._id, peer))

    def reason(self, peer: int) -> str:
        """Says why a peer has its transport, and no better one."""
        return text(lib.mp_transport_reason(self._id, peer))

    def connected(self, peer: int) -> bool:
        return bool(lib.mp_transport_connected(self._id, peer) == 1)

    def connect(self, peer: int) -> None:
        """Raises unless kernels can use the peer: see the settings `peers` and `spare_peers`."""
        wait(lambda context: lib.mp_transport_connect(context, self._id, peer))

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until all ranks have called it. It runs on the CPU, and waits for no kernel."""
        wait(lambda context: lib.mp_transport_barrier(context, self._id), timeout)

    def enable_calls(self) -> None:
        """Loads the kernels of the teams' calls, such as `Team.put`. It is collective."""
        wait(lambda context: lib.mp_transport_enable_calls(context, self._id))

    def new_window(self, size: int, *, multicast: bool = False) -> Window:
        """Returns zeroed memory of that many bytes on every rank. It is collective."""
        make = lib.mp_transport_new_multicast_window if multicast else lib.mp_transport_new_window
        window = wait(lambda context: new(make, context, self._id, size))
        return Window(self._rank, window)._indexed()

    def register(self, array: Buffer) -> Window:
        """Makes a window of an array, and holds that until it is freed. It is collective.

        The ranks' arrays may differ in size.
        """
        return self.world.register(array)

    def register_local(self, array: Buffer) -> Window:
        """Like `register`, for this rank alone. Peers reach it by a token from `Window.share`."""
        return Window._of_array(
            self._rank, array, lambda *span: new(lib.mp_transport_register_local, self._id, *span)
        )

    def open(self, token: bytes, timeout: float | None = None) -> Window:
        """Returns the window of a peer's token. Give its `at` to a put or get with its `owner`."""
        args = self._id, _token(token)
        window = wait(lambda context: new(lib.mp_transport_open, context, *args), timeout)
        return Window(self._rank, window, registered=True)

    def withdraw(self, token: bytes, timeout: float | None = None) -> None:
        """Ends one of this rank's tokens. Once it returns, no rank touches the array by that."""
        args = self._id, _token(token)
        wait(lambda context: lib.mp_transport_withdraw(context, *args), timeout)

    def new_stream(self) -> Stream:
        return self._rank.streams.new()

    def sync(self, stream: object = None, timeout: float | None = None) -> None:
        """Does `Stream.sync` for any stream, by default the current one."""
        self._rank.streams.resolve(stream).sync(timeout)

    def compile(
        self,
        source: str,
        *,
        name: str = "",
        headers: str | os.PathLike[str] | None = None,
        defines: Mapping[str, object] | None = None,
    ) -> Module:
        """Compiles CUDA C++17 with NVRTC, or for the host device with g++.

        <multipeer/device.cuh> is built in, and `headers` is a folder of further files to include.
        """
        macros = [f"{macro}={value}".encode() for macro, value in (defines or {}).items()]
        program = _abi.Source(
            text=source.encode(),
            name=name.encode(),
            headers=None if headers is None else os.fsencode(headers),
            defines=(ctypes.c_char_p * (len(macros) + 1))(*macros),
        )
        args = self._id, ctypes.byref(program)
        return Module(self._rank, wait(lambda context: new(lib.mp_device_compile, context, *args)))


def _token(token: bytes) -> bytes:
    raw = bytes(memoryview(token))
    if len(raw) != _abi.TOKEN_BYTES:
        raise BadArgumentError(f"a token has {_abi.TOKEN_BYTES} bytes, not {len(raw)}")
    return raw


def _connect(meet: Callable[[float | None], int], config: Config) -> Transport:
    settings, made = to_struct(config), ctypes.c_uint64()
    bootstrap = meet(config.get("timeout") or None)

    def connect(context: int) -> None:
        lib.mp_transport_new(context, bootstrap, ctypes.byref(settings), ctypes.byref(made))
        lib.mp_transport_exchange(context, made.value)

    try:
        wait(connect)
        return Transport(made.value)
    except BaseException:
        lib.mp_transport_close(made.value)
        raise
    finally:
        lib.mp_bootstrap_close(bootstrap)
