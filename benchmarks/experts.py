"""Measures expert dispatch and combine among 8 ranks on one GPU, under MPS.

They are all mapped, and then on two simulated hosts, beside an all-to-all of the bytes that must
cross. The command verifies all data.
"""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from harness import Bar, Multipeer, median, output, private_mps, report

RANKS, HOSTS = 8, 2
JOB = ("-n", str(RANKS))
NETWORK = (*JOB, "--hosts", str(HOSTS))

MICROSECONDS = {
    (1, "dispatch"): 15,
    (1, "combine"): 10,
    (16, "dispatch"): 15,
    (16, "fp8 dispatch"): 15,
    (16, "combine"): 10,
    (128, "fp8 dispatch"): 45,
    (128, "grouped fp8 dispatch"): 45,
    (128, "combine"): 55,
}


def moe(ours: Multipeer, *flags: str) -> Any:
    return json.loads(output([ours.path, "bench", "moe", "--device", "cuda", "--json", *flags]))


def name(row: Any) -> str:
    return f"{row['step']}, {row['tokens']} tokens"


def mapped_bars(ours: Multipeer) -> Iterator[Bar]:
    measured = moe(ours, *JOB)
    for row in measured["rows"]:
        if most := MICROSECONDS.get((row["tokens"], row["step"])):
            yield Bar(name(row), "us", row["us"], "the goal", most, 1)
        elif row["tokens"] == 4096:
            limit = measured["memory_gbps"]
            yield Bar(name(row), "GB/s", row["traffic_gbps"], "memory limit", limit, 0.8)


def network_bars(ours: Multipeer) -> Iterator[Bar]:
    all_to_all: dict[int, float] = {}
    for row in moe(ours, *NETWORK, "--tokens", "128")["rows"]:
        piece = row["crossing_bytes"] // (RANKS - RANKS // HOSTS) // 128 * 128
        if piece not in all_to_all:
            all_to_all[piece] = ours.bench("alltoall", piece, piece, *NETWORK)[piece]["us"]
        work = f"{name(row)}, {HOSTS} hosts"
        yield Bar(work, "us", row["us"], "our all-to-all", all_to_all[piece], 1.25)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=3, help="over the network, which varies much")


def main() -> None:
    ours = Multipeer(__doc__, add_flags)
    with private_mps():
        bars = list(mapped_bars(ours))
        rounds = [list(network_bars(ours)) for _ in range(ours.args.rounds)]
    report(bars + [median(bar) for bar in zip(*rounds, strict=True)])


if __name__ == "__main__":
    main()
