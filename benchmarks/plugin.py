"""Runs NCCL over multipeer's network plugin: verified under PyTorch, and timed beside its sockets.

Two ranks share one GPU and talk over loopback. It needs MPS, and PyTorch with its NCCL.
"""

import argparse
import contextlib
import datetime
import importlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nccl
from harness import Bar, own_host, private_mps, report, size_name
from network import LARGE, measure_nccl

# Numbers of 4-byte elements, from one to many times NCCL's buffers, and mostly odd.
COUNTS = (1, 2, 1001, 16385, 100_003, 1 << 20, (16 << 20) + 7)
# What NCCL logs when it has chosen the plugin, and for each connection that it makes with it.
PROOFS = ("Using network multipeer", "via NET/multipeer/")
# The plugin's settings, and how NCCL has laid out its channels.
DETAILS = ("NET/multipeer: using", "p2p channels per peer")


@contextlib.contextmanager
def through_plugin() -> Iterator[dict[str, str]]:
    """Gives the ranks' settings, and then finds in both their logs that NCCL used the plugin."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield {
                "NCCL_NET_PLUGIN": "multipeer",
                "NCCL_NET": "multipeer",
                "NCCL_DEBUG": "INFO",
                "NCCL_DEBUG_SUBSYS": "INIT,NET",
                "NCCL_DEBUG_FILE": f"{folder}/%p.log",
            }
            logs = [path.read_text() for path in Path(folder).iterdir()]
            if len(logs) != 2 or not all(proof in log for log in logs for proof in PROOFS):
                raise RuntimeError("NCCL's logs do not show that both ranks used the plugin")
        except BaseException:
            for path in Path(folder).iterdir():
                print(*path.read_text().splitlines()[-40:], sep="\n", file=sys.stderr)
            raise
    for text in (*PROOFS, *DETAILS):
        lines = [line.split("NCCL INFO ")[-1] for line in logs[0].splitlines() if text in line]
        print("NCCL's log:", *lines[:1], file=sys.stderr)


def verify_rank(rank: int, store: str, settings: Mapping[str, str]) -> None:
    os.environ.update(settings, **own_host(rank), NCCL_GRAPH_MIXING_SUPPORT="0")
    torch, dist = (importlib.import_module(name) for name in ("torch", "torch.distributed"))
    torch.cuda.set_device(0)
    patience = datetime.timedelta(seconds=nccl.PATIENCE)
    dist.init_process_group("nccl", f"file://{store}", patience, world_size=2, rank=rank)
    wrong = []
    for count in COUNTS:
        data = [torch.arange(count, dtype=torch.int32, device="cuda") * k + count for k in (3, 7)]
        total, got = data[rank].clone(), torch.zeros_like(data[rank])
        dist.all_reduce(total)
        for source in (0, 1):
            if rank == source:
                dist.send(data[rank], 1 - rank)
            else:
                dist.recv(got, source)
        if not torch.equal(total, data[0] + data[1]):
            wrong.append(f"all-reduce of {count}")
        if not torch.equal(got, data[1 - rank]):
            wrong.append(f"send/recv of {count}")
    dist.destroy_process_group()
    if wrong:
        raise RuntimeError(f"rank {rank} got wrong data: {', '.join(wrong)}")


def verify() -> None:
    with (
        through_plugin() as settings,
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        for rank in [pool.submit(verify_rank, r, f"{folder}/store", settings) for r in (0, 1)]:
            rank.result()
    print(f"PyTorch: all-reduce and send/recv verified at {len(COUNTS)} sizes", flush=True)


def measure() -> nccl.Figures:
    with through_plugin() as settings:
        figures = nccl.measure(LARGE, settings)
    print(f"NCCL, plugin: {figures}", file=sys.stderr)
    return figures


def bars() -> list[Bar]:
    ours, theirs = measure(), measure_nccl()
    us, quickest = min((min(f.graph_us, f.stream_us), name) for name, f in theirs.items())
    gbps, fastest = max((f.gbps, name) for name, f in theirs.items())
    latency, large = min(ours.graph_us, ours.stream_us), f"send/recv, {size_name(LARGE)}"
    return [
        Bar("send/recv, 8 B", "us", latency, f"sockets, {quickest}", us, 1.1),
        Bar(large, "GB/s", ours.gbps, "sockets, default", theirs["default"].gbps, 1.5),
        Bar(large, "GB/s", ours.gbps, f"sockets, {fastest}", gbps, 1.0),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="as given to capi/install.sh")
    parser.add_argument(
        "--only", choices=("verify", "bars", "plugin"), help="plugin: time it alone"
    )
    args = parser.parse_args()
    library = args.prefix.resolve() / "lib" / "libnccl-net-multipeer.so"
    if not library.exists():
        parser.error(f"there is no {library}; run capi/install.sh {args.prefix}")
    # The ranks are new processes, and so their loaders see this.
    search = filter(None, (str(library.parent), os.environ.get("LD_LIBRARY_PATH")))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(search)
    with private_mps():
        if args.only in (None, "verify"):
            verify()
        if args.only == "plugin":
            measure()
        if args.only in (None, "bars"):
            report(bars())


if __name__ == "__main__":
    main()
