"""Measures the collectives beside NVSHMEM, and beside the memory limit: one GPU, under MPS.

Needs nvcc, Open MPI, and NVSHMEM from NVSHMEM_HOME or from NVIDIA's wheel. A measurement that
fails is reported as such, and the others go on.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import with_nvshmem
from harness import Bar, Multipeer, mpirun, private_mps, report, size_name, step_bars

RANKS = (2, 4, 8)
SMALL = (1 << 10, 16 << 10)
LARGE = 64 << 20  # a rank's whole buffer
# A barrier's fence differs by up to 0.1 us from one job to the next.
BARRIER_JOBS = 3
WITH_BARS = ("startup", "allreduce", "allgather", "alltoall")
ONLY_STEPS = ("broadcast", "scatter", "gather", "reduce", "reducescatter")

Report = dict[str, Any]


class Jobs:
    """Runs jobs that print JSON, within one time limit. None may take more than half of it."""

    def __init__(self, seconds: float) -> None:
        self.longest, self.end = seconds / 2, time.monotonic() + seconds

    def run(self, what: str, command: Sequence[str], env: Mapping[str, str]) -> Report:
        """Returns the job's document, even if it then failed, or else an empty one."""
        start, text = time.monotonic(), ""
        try:
            if start >= self.end:
                raise TimeoutError("no time is left")
            text = self.output(command, env, min(self.longest, self.end - start))
            # A library may have printed lines of its own.
            document: Report = json.JSONDecoder().raw_decode(text, f"\n{text}".index("\n{"))[0]
        except (OSError, ValueError) as error:
            print(f"{what}: no result: {text.strip() or error}", file=sys.stderr)
            return {}
        print(f"{what}: {document.get('error', 'done')}", end=" ", file=sys.stderr)
        print(f"({time.monotonic() - start:.1f} s)", file=sys.stderr)
        return document

    @staticmethod
    def output(command: Sequence[str], env: Mapping[str, str], seconds: float) -> str:
        with tempfile.TemporaryFile("w+") as text:
            job = subprocess.Popen(
                command, env={**os.environ, **env}, stdin=subprocess.DEVNULL, stdout=text
            )
            try:
                job.wait(seconds)
            except subprocess.TimeoutExpired:
                job.terminate()  # Killing it could leave kernels running, and break the MPS server.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(5)
            text.seek(0)
            return text.read() or f"status {job.returncode}"


def measure(ours: Multipeer, jobs: Jobs, ranks: int, names: Sequence[str]) -> dict[str, Report]:
    """Returns the reports with no wrong data by name: from one job, or if that fails, one each."""
    flags = ["-n", str(ranks), "--min-size", str(SMALL[0]), "--max-size", str(LARGE)]
    if plots := ours.args.plots:  # The command adds the names of several benchmarks itself.
        suffix = f"-{names[0]}" if len(names) == 1 else ""
        flags += ["--plot", f"{plots}/{ranks}-ranks{suffix}.svg"]
    command = [ours.path, "bench", *names, "--device", "cuda", "--json", *flags]
    document = jobs.run(f"{' '.join(names)}, {ranks} ranks", command, {})
    if len(names) > 1 and "reports" not in document:
        return {k: v for name in names for k, v in measure(ours, jobs, ranks, [name]).items()}
    reports = {r["name"]: r for r in document.get("reports", [document]) if r.get("ok")}
    if plots:
        for name, measured in reports.items():
            (plots / f"{ranks}-ranks-{name}.json").write_text(json.dumps(measured))
    return reports


def median_barrier(ours: Multipeer, jobs: Jobs, ranks: int) -> Report:
    runs = [measure(ours, jobs, ranks, ["barrier"]).get("barrier") for _ in range(BARRIER_JOBS)]
    done = sorted(filter(None, runs), key=lambda run: figure(run, "us"))
    return done[len(done) // 2] if done else {}


def measure_nvshmem(jobs: Jobs, folder: Path) -> dict[int, Report]:
    try:
        program = with_nvshmem.program(folder, "nvshmem_collectives")
        settings = {ranks: with_nvshmem.settings(ranks) for ranks in RANKS}
    except SystemExit as failure:
        print(f"NVSHMEM: no result: {failure}", file=sys.stderr)
        return {}
    return {n: jobs.run(f"NVSHMEM, {n} ranks", [*mpirun(n), program], settings[n]) for n in RANKS}


def figure(measured: Report, field: str, **where: object) -> float:
    """A field of the row that matches, or NaN."""
    for row in measured.get("rows", []):
        if where.items() <= row.items():
            return float(row.get(field, math.nan))
    return math.nan


def limit_bar(work: str, measured: Report, ratio: float, **where: object) -> Bar:
    rate, limit = figure(measured, "traffic_gbps", **where), measured.get("memory_gbps", math.nan)
    return Bar(work, "GB/s", rate, "memory limit", limit, ratio)


def collective_bars(ranks: int, ours: Mapping[str, Report], theirs: Report) -> list[Bar]:
    def beside(work: str, us: float, key: str, ratio: float) -> Bar:
        return Bar(f"{work}, {ranks} ranks", "us", us, "NVSHMEM", theirs.get(key, math.nan), ratio)

    bars = [beside("barrier in a kernel", figure(ours.get("barrier", {}), "us"), "barrier", 0.5)]
    for size in SMALL:
        us = figure(ours.get("allreduce", {}), "kernel_us", bytes=size)
        work = f"all-reduce in a kernel, {size_name(size)}"
        bars.append(beside(work, us, f"allreduce {size}", 0.25))
    for name, pieces in (("all-reduce", 1), ("all-gather", ranks), ("all-to-all", ranks)):
        measured = ours.get(name.replace("-", ""), {})
        work = f"{name}, {size_name(LARGE)}, {ranks} ranks"
        bars.append(limit_bar(work, measured, 0.75, bytes=LARGE // pieces))
    return [*bars, beside("start-up", figure(ours.get("startup", {}), "us"), "startup", 0.4)]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plots", type=Path, help="a folder for the plots and the rows")
    with_nvshmem.add_flag(parser)
    parser.add_argument("--seconds", type=float, default=600, help="the time limit of all jobs")


def main() -> None:
    ours = Multipeer(__doc__, add_flags)
    jobs = Jobs(ours.args.seconds)
    if ours.args.plots:
        ours.args.plots.mkdir(parents=True, exist_ok=True)
    with private_mps(), tempfile.TemporaryDirectory() as folder:
        measured = {ranks: measure(ours, jobs, ranks, WITH_BARS) for ranks in RANKS}
        for ranks in RANKS:
            measured[ranks]["barrier"] = median_barrier(ours, jobs, ranks)
        # NVSHMEM's kernels have no deadline, so one that hangs must not come before the bars above.
        theirs = measure_nvshmem(jobs, ours.args.nvshmem or Path(folder))
        for ranks in RANKS:
            measured[ranks].update(measure(ours, jobs, ranks, ONLY_STEPS))
    bars = [bar for n in RANKS for bar in collective_bars(n, measured[n], theirs.get(n, {}))]
    bars += [bar for n in RANKS for r in measured[n].values() for bar in step_bars(r)]
    report(bars)


if __name__ == "__main__":
    main()
