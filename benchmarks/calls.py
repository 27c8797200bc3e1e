"""Measures the collectives where a PyTorch program calls them, at every size from 1 KiB to 64 MiB.

Mapped ranks are beside PyTorch's symmetric memory, and those over tcp beside NCCL. It needs one
GPU, MPS, Open MPI, PyTorch and the package multipeer. The plots need Matplotlib.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import HERE, Bar, median, mpirun, output, private_mps, report, size_name, torch_job
from nccl import TUNINGS

RANKS = (2, 4)
OURS = "multipeer"
ONE_COLLECTIVE = """
import multipeer
with multipeer.Transport.from_env() as t:
    multipeer.Communicator(t.world).all_reduce(t.new_window(1024).array("float32"))
    t.sync()
"""

# A curve has a bar for each size.
Curves = dict[str, list[Bar]]


def limit(work: str, size: int) -> float:
    if "eager" in work:
        return 1.25
    return 0.9 if "window" in work and size <= 1 << 20 else 1.0


def run_job(path: str, ranks: int, settings: Mapping[str, str]) -> Curves:
    curves, command = {}, [sys.executable, str(HERE / "calls_rank.py"), path]
    for work, libraries in torch_job(command, ranks, path, settings).items():
        name, ours = f"{work}, {path}, {ranks} ranks", libraries.pop(OURS)
        ((peer, theirs),) = libraries.items()
        curves[name] = [
            Bar(
                f"{name}, {size_name(int(size))}",
                "us",
                us,
                peer,
                theirs[size],
                limit(work, int(size)),
            )
            for size, us in ours.items()
        ]
    return curves


def beside_the_best(rounds: Sequence[Bar]) -> Bar:
    bar = median(rounds)
    bar.theirs = min(b.theirs for b in rounds)
    return bar


def tcp_curves(ranks: int) -> Curves:
    """NCCL reads its settings once in a process, so each takes a job."""
    jobs = [run_job("tcp", ranks, settings) for settings in TUNINGS.values()]
    return {
        name: [beside_the_best(rounds) for rounds in zip(*(job[name] for job in jobs), strict=True)]
        for name in jobs[0]
    }


def geometric_mean(name: str, curve: Sequence[Bar]) -> Bar:
    ours = statistics.geometric_mean(b.ours for b in curve)
    theirs = statistics.geometric_mean(b.theirs for b in curve)
    return Bar(f"{name}, geometric mean", "us", ours, curve[0].peer, theirs, 0.7)


def first_job() -> Bar:
    """Compares a job that finds the driver's cache empty with the next."""
    command = [sys.executable, "-c", ONE_COLLECTIVE]
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.monotonic()
            output(command, {"CUDA_CACHE_PATH": cache, "MULTIPEER_SIZE": "1"})
            times.append((time.monotonic() - start) * 1e6)
    return Bar("a first job", "us", times[0], "the second, and 1.5 s", times[1] + 1.5e6, 1.0)


def host_time() -> Bar:
    prefix = Path(importlib.import_module("multipeer").library_path()).parents[1]
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmultipeer"]
    with tempfile.TemporaryDirectory() as folder:
        output(["cc", "-O2", HERE / "host_time.c", "-o", f"{folder}/program", *flags])
        us = float(output([*mpirun(2), f"{folder}/program"]))
    return Bar("the host's time for a call from C", "us", us, "our aim", 6, 1.0)


def draw(curves: Curves, folder: Path) -> None:
    figures = importlib.import_module("matplotlib.figure")
    folder.mkdir(parents=True, exist_ok=True)
    for name, curve in curves.items():
        figure, sizes = figures.Figure(), [1 << 10 + i for i in range(len(curve))]
        axes = figure.add_subplot(title=f"{name} on one GPU", xlabel="bytes", ylabel="us")
        axes.loglog(sizes, [b.ours for b in curve], "o-", label=OURS)
        axes.loglog(sizes, [b.theirs for b in curve], "s-", label=curve[0].peer)
        axes.legend()
        figure.savefig(folder / f"{name.replace(',', '').replace(' ', '-')}.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plots", type=Path, help="a folder for the plots")
    parser.add_argument("--only", choices=("mapped", "tcp"), help="leave the other path out")
    args, curves = parser.parse_args(), {}
    with private_mps():
        bars = [first_job(), host_time()]
        for ranks in RANKS:
            if args.only != "tcp":
                curves.update(run_job("mapped", ranks, {}))
            if args.only != "mapped":
                curves.update(tcp := tcp_curves(ranks))
                bars += [geometric_mean(name, c) for name, c in tcp.items() if len(c) > 1]
    if args.plots:
        draw(curves, args.plots)
    report([*(bar for curve in curves.values() for bar in curve), *bars])


if __name__ == "__main__":
    main()
