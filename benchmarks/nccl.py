"""Times NCCL's send and receive between two processes on one GPU, over loopback sockets.

It calls libnccl and the driver directly, so that no framework's cost is counted.
"""

import ctypes
import importlib.util
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from queue import Queue

from harness import own_host

# NCCL's defaults, and the settings that can make its sockets faster.
TUNINGS: dict[str, dict[str, str]] = {"default": {}} | {
    f"{threads} threads x {sockets} sockets": {
        "NCCL_SOCKET_NTHREADS": str(threads),
        "NCCL_NSOCKS_PERTHREAD": str(sockets),
    }
    for threads, sockets in ((2, 2), (4, 1), (8, 1))
}
ROUND_TRIPS = 200
SAMPLES = 9
PATIENCE = 10  # seconds, for what takes about one
NON_BLOCKING, CAPTURE_RELAXED, NCCL_BYTE = 1, 2, 0


@dataclass
class Figures:
    """The time of 8 bytes one way, in a graph and launched call by call, and a large rate."""

    graph_us: float
    stream_us: float
    gbps: float

    def __str__(self) -> str:
        times = f"{self.graph_us:.1f} us in a graph, {self.stream_us:.1f} us call by call"
        return f"{times}, {self.gbps:.2f} GB/s"


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def nccl_library() -> str:
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if wheel and wheel.submodule_search_locations:
        return str(Path(next(iter(wheel.submodule_search_locations))) / "lib" / "libnccl.so.2")
    return "libnccl.so.2"


class Rank:
    def __init__(self, rank: int, mailbox: Queue[bytes], size: int) -> None:
        self.rank, self.size, self.aborted = rank, size, False
        self.libraries = {"cu": ctypes.CDLL("libcuda.so.1"), "nc": ctypes.CDLL(nccl_library())}
        context, self.stream, self.buffer, self.comm = (c_void_p() for _ in range(4))
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", byref(self.stream), NON_BLOCKING)
        self.call("cuMemAlloc_v2", byref(self.buffer), c_size_t(size))

        unique = UniqueId()
        if rank == 0:
            self.call("ncclGetUniqueId", byref(unique))
            mailbox.put(bytes(unique))
        else:
            unique = UniqueId.from_buffer_copy(mailbox.get(timeout=60))
        self.call("ncclCommInitRank", byref(self.comm), 2, unique, rank)

    def call(self, name: str, *args: object) -> None:
        if self.aborted:
            raise TimeoutError(f"rank {self.rank} was not done in {PATIENCE} s")
        if status := getattr(self.libraries[name[:2]], name)(*args):
            raise RuntimeError(f"{name} failed with status {status}")

    def abort(self) -> None:
        """Ends NCCL's kernels, which have no deadline and must not be killed under MPS."""
        self.aborted = True
        self.libraries["nc"].ncclCommAbort(self.comm)

    def move(self, source: int, size: int) -> None:
        name = "ncclSend" if self.rank == source else "ncclRecv"
        peer = 1 - self.rank
        self.call(name, self.buffer, c_size_t(size), NCCL_BYTE, peer, self.comm, self.stream)

    def ping_pong(self) -> None:
        for turn in range(2 * ROUND_TRIPS):
            self.move(turn % 2, 8)

    def seconds(self, work: Callable[[], None]) -> float:
        """The median time of work, after a run that warms up."""
        samples = []
        for _ in range(1 + SAMPLES):
            start = time.perf_counter()
            work()
            self.call("cuStreamSynchronize", self.stream)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples[1:])

    def seconds_in_graph(self, work: Callable[[], None]) -> float:
        graph, executable = c_void_p(), c_void_p()
        self.call("cuStreamBeginCapture_v2", self.stream, CAPTURE_RELAXED)
        work()
        self.call("cuStreamEndCapture", self.stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, ctypes.c_uint64(0))
        seconds = self.seconds(lambda: self.call("cuGraphLaunch", executable, self.stream))
        self.call("cuGraphExecDestroy", executable)
        self.call("cuGraphDestroy", graph)
        return seconds

    def measure(self) -> Figures:
        """Rank 1's figures count, as it sees the large message arrive."""
        one_way_us = 1e6 / (2 * ROUND_TRIPS)
        stream_us = self.seconds(self.ping_pong) * one_way_us
        gbps = self.size / self.seconds(lambda: self.move(0, self.size)) / 1e9
        graph_us = self.seconds_in_graph(self.ping_pong) * one_way_us
        return Figures(graph_us, stream_us, gbps)


def run_rank(rank: int, mailbox: Queue[bytes], size: int, settings: Mapping[str, str]) -> Figures:
    os.environ.update(settings, **own_host(rank), NCCL_GRAPH_MIXING_SUPPORT="0")
    me = Rank(rank, mailbox, size)
    watchdog = threading.Timer(PATIENCE, me.abort)
    watchdog.daemon = True
    watchdog.start()
    figures = me.measure()
    watchdog.cancel()
    return figures


def measure(size: int, settings: Mapping[str, str]) -> Figures:
    """Runs two ranks with the given NCCL variables. They need MPS."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        mailbox = manager.Queue()
        ranks = [pool.submit(run_rank, rank, mailbox, size, settings) for rank in (0, 1)]
        return [rank.result() for rank in ranks][1]
