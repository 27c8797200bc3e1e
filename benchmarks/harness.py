"""What the comparisons share: running programs, a private MPS daemon and the table of bars."""

import argparse
import contextlib
import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# A figure this close to its bar counts as met: that much varies from one job to the next.
SLACK = 0.05


def output(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> str:
    """Runs a program and returns its standard output. A failure ends the script."""
    try:
        done = subprocess.run(
            command, env={**os.environ, **(env or {})}, stdout=subprocess.PIPE, text=True
        )
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not installed")
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed with status {done.returncode}\n{done.stdout}")
    return done.stdout


def mpirun(ranks: int) -> list[str]:
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return ["mpirun", *as_root, "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]


def own_host(rank: int) -> dict[str, str]:
    """Ranks that differ in their host's id use the network. NCCL lets only those share a GPU."""
    sockets = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return {"NCCL_HOSTID": f"host{rank}", "MULTIPEER_HOST_ID": f"host{rank}", **sockets}


def torch_job(
    command: Sequence[str | Path], ranks: int, path: str, settings: Mapping[str, str]
) -> Any:
    """Runs ranks that get their number, their count and a file to meet at, and returns the JSON
    that rank 0 prints last. Unless the path is "mapped", each rank is a host."""
    common = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MULTIPEER_WAIT_TIMEOUT": "20s", **settings}
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen(
                [*command, str(rank), str(ranks), f"file://{folder}/store"],
                env=common if path == "mapped" else {**common, **own_host(rank)},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]
        texts = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"the job of {ranks} ranks, {path}, has failed")
    return json.loads(texts[0].splitlines()[-1])


def mpi_flags(stage: str) -> list[str]:
    """The include (stage "compile") or library ("link") flags of Open MPI that nvcc accepts."""
    flags = output(["mpicc", f"--showme:{stage}"]).split()
    return ["-DOMPI_SKIP_MPICXX", *(f for f in flags if f.startswith(("-I", "-L", "-l")))]


@contextlib.contextmanager
def private_mps() -> Iterator[None]:
    """Lets the processes started inside run their kernels on one GPU at the same time."""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=folder, CUDA_MPS_LOG_DIRECTORY=folder)
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        try:
            yield
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input="quit\n", text=True, check=False)
            del os.environ["CUDA_MPS_PIPE_DIRECTORY"], os.environ["CUDA_MPS_LOG_DIRECTORY"]


class Multipeer:
    """The multipeer command, named on the script's command line."""

    def __init__(
        self,
        description: str | None,
        add_flags: Callable[[argparse.ArgumentParser], None] | None = None,
    ) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("multipeer", help="the command, from `go build ./cmd/multipeer`")
        if add_flags:
            add_flags(parser)
        self.args = parser.parse_args()
        self.path = str(self.args.multipeer)

    def bench(self, name: str, low: int, high: int, *flags: str) -> dict[int, dict[str, Any]]:
        """Returns the rows of a benchmark on the GPU by size. It fails if any data was wrong."""
        sizes = ["--min-size", str(low), "--max-size", str(high)]
        command = [self.path, "bench", name, "--device", "cuda", "--json", *sizes, *flags]
        return {row["bytes"]: row for row in json.loads(output(command))["rows"]}


@dataclass
class Bar:
    """Our figure beside a peer's. In microseconds and registers less is better; else more."""

    work: str
    unit: str
    ours: float
    peer: str
    theirs: float
    ratio: float

    def less_is_better(self) -> bool:
        return self.unit in ("us", "registers")

    def met(self, slack: float = SLACK) -> bool:
        limit = self.ratio * self.theirs
        if self.less_is_better():
            return self.ours <= limit * (1 + slack)
        return self.ours >= limit * (1 - slack)

    def verdict(self) -> str:
        if math.isnan(self.ours) or math.isnan(self.theirs):
            return "not measured"
        if self.met(slack=0):
            return "met"
        return f"within {SLACK:.0%}" if self.met() else "missed"


def median(rounds: Sequence[Bar]) -> Bar:
    """Makes one bar of its rounds, with the median of each side."""
    ours = statistics.median(b.ours for b in rounds)
    return replace(rounds[0], ours=ours, theirs=statistics.median(b.theirs for b in rounds))


def batch_bars(ours: Multipeer, *flags: str, where: str = "") -> list[Bar]:
    """Compares a batch of scattered blocks with one put of as many bytes."""
    block = 32 << 10
    row = ours.bench("batch", block, block, *flags)[block]
    work = f"batch, {row['ranges']:,} x {size_name(block)}{where}"
    return [
        Bar(f"{work}, list on the {place}", "GB/s", row[field], "our put", row["put_gbps"], 0.8)
        for place, field in (("host", "gbps"), ("device", "device_list_gbps"))
    ]


def step_bars(measured: Mapping[str, Any]) -> list[Bar]:
    """Finds a curve's steepest rise and fall: twice the size should take 0.9 to 2.2 x the time."""
    steps = list(itertools.pairwise(measured.get("rows", [])))
    if not steps:
        return []
    steps.sort(key=lambda step: step[1]["us"] / step[0]["us"])

    def bar(row: Mapping[str, Any], other: Mapping[str, Any], ratio: float) -> Bar:
        work = f"{measured['name']}, {measured['ranks']} ranks, {size_name(row['bytes'])}"
        return Bar(work, "us", row["us"], size_name(other["bytes"]), other["us"], ratio)

    return [bar(steps[-1][1], steps[-1][0], 2.2), bar(steps[0][0], steps[0][1], 1.11)]


def size_name(size: int) -> str:
    for unit, scale in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size // scale} {unit}"
    return f"{size} B"


def report(bars: Sequence[Bar]) -> None:
    """Prints a Markdown table, and ends the script with status 1 if a bar was not met."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    if shutil.which(query[0]):
        print(output(query))
    print("| work | unit | multipeer | beside | its figure | ratio | bar | |")
    print("|---|---|--:|---|--:|--:|--:|---|")
    for b in bars:
        bound = "≤" if b.less_is_better() else "≥"
        digits = 2 if b.theirs < 20 or b.ours < 20 else 0
        print(
            f"| {b.work} | {b.unit} | {b.ours:.{digits}f} | {b.peer} | {b.theirs:.{digits}f} "
            f"| {b.ours / b.theirs:.2f} | {bound} {b.ratio} | {b.verdict()} |"
        )
    sys.exit(0 if all(b.met() for b in bars) else 1)
