"""Builds NVSHMEM's programs against multipeer and against NVSHMEM, and compares time and registers.

Needs nvcc, cuobjdump, Open MPI, MPS, and NVSHMEM from NVSHMEM_HOME or from NVIDIA's wheel.
"""

import argparse
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import with_nvshmem
from harness import Bar, median, mpirun, output, private_mps, report, size_name

NAMES = ("nvshmem", "nvshmem_collectives")
KERNELS = ("ping_pong", "put", "barrier", "all_reduce")
SCOPES = {None: "", "0": ", thread", "1": ", warp", "2": ", block"}


def measure(programs: list[str], ranks: int) -> list[Any]:
    settings = {**with_nvshmem.settings(ranks), "MULTIPEER_WAIT_TIMEOUT": "20s"}
    return [json.loads(output([*mpirun(ranks), p], settings).splitlines()[-1]) for p in programs]


def bar(work: str, unit: str, ours: float, theirs: float) -> Bar:
    return Bar(work, unit, ours, "NVSHMEM", theirs, 1)


def transfer_bars(programs: list[str]) -> list[Bar]:
    ours, theirs = measure(programs, 2)
    return [
        bar(f"put + signal, {size_name(int(size))}", "us", us, theirs["put_signal_us"][size])
        for size, us in ours["put_signal_us"].items()
    ] + [
        bar(f"put, grid of {blocks}", "GB/s", rate, theirs["put_gbps"][blocks])
        for blocks, rate in ours["put_gbps"].items()
    ]


def collective_bars(programs: list[str], ranks: int) -> list[Bar]:
    ours, theirs = measure(programs, ranks)
    return [bar(f"{work}, {ranks} ranks", "us", us, theirs[work]) for work, us in ours.items()]


def registers(program: str) -> dict[str, int]:
    """Returns the count of each of the program's kernels that make calls."""
    usage = output(["cuobjdump", "--dump-resource-usage", program])
    names = "|".join(f"{len(name)}{name}" for name in KERNELS)  # as they are mangled
    found = re.finditer(rf"_GLOBAL__N_\w*?({names})(?:IL5Scope(\d))?E\w*:\s+REG:(\d+)", usage)
    return {match[1].lstrip("0123456789") + SCOPES[match[2]]: int(match[3]) for match in found}


def register_bars(programs: list[str]) -> list[Bar]:
    ours, theirs = map(registers, programs)
    if not ours or ours.keys() != theirs.keys():
        raise SystemExit(f"cuobjdump lists other kernels: {ours} and {theirs}")
    return [bar(kernel, "registers", ours[kernel], theirs[kernel]) for kernel in sorted(ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where capi/install.sh has installed multipeer")
    parser.add_argument("--rounds", type=int, default=5, help="the jobs of each put's median")
    with_nvshmem.add_flag(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool, private_mps():
        folder = args.nvshmem or Path(scratch)
        builds = [
            [pool.submit(with_nvshmem.program, folder, name, ours) for ours in (args.prefix, None)]
            for name in NAMES
        ]
        transfers, collectives = ([build.result() for build in pair] for pair in builds)
        bars = register_bars(transfers) + register_bars(collectives)
        rounds = [transfer_bars(transfers) for _ in range(args.rounds)]
        bars += [median(same) for same in zip(*rounds, strict=True)]
        bars += [row for ranks in (2, 4, 8) for row in collective_bars(collectives, ranks)]
    report(bars)


if __name__ == "__main__":
    main()
