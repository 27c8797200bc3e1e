"""Measures one PyTorch program under with-multipeer and over NVIDIA's NCCL.

It needs one GPU, MPS, PyTorch and the package multipeer. NCCL lets ranks share a GPU only as hosts,
so its time on the host is that of a call over sockets.
"""

import importlib
import sys
from pathlib import Path

from harness import HERE, Bar, private_mps, report, torch_job
from nccl import TUNINGS

RANKS = (2, 4)


def main() -> None:
    prefix = Path(importlib.import_module("multipeer").library_path()).parents[1]
    program = [sys.executable, str(HERE / "frameworks_rank.py")]
    preloaded, bars = ["sh", str(prefix / "bin/with-multipeer"), *program], []
    with private_mps():
        for ranks in RANKS:
            ours = torch_job([*preloaded, "steps"], ranks, "tcp", {})
            theirs = [torch_job([*program, "steps"], ranks, "tcp", t) for t in TUNINGS.values()]
            best = {work: min(times[work] for times in theirs) for work in ours}
            for work in ("DDP", "FSDP2"):
                name = f"a step of {work} over tcp, {ranks} ranks"
                bars.append(Bar(name, "us", ours[work], "NCCL", best[work], 0.8))
            if ranks == RANKS[0]:
                us = torch_job([*preloaded, "calls"], ranks, "mapped", {})["call"]
                name = "the host's time for dist.all_reduce of 1 KiB"
                bars.append(Bar(name, "us", us, "NCCL", best["call"], 1.0))
    report(bars)


if __name__ == "__main__":
    main()
