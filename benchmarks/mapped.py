"""Measures multipeer beside NVSHMEM over mapped memory: two processes on one GPU, under MPS.

Needs nvcc, Open MPI, and NVSHMEM from NVSHMEM_HOME or from NVIDIA's wheel.
"""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

from harness import HERE, Bar, Multipeer, mpi_flags, mpirun, output, private_mps, report, size_name

LARGE = 256 << 20
LATENCY_SIZES = (8, 256 << 10)


def nvshmem_home() -> Path:
    if home := os.environ.get("NVSHMEM_HOME"):
        return Path(home)
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvshmem")
    if not wheel or not wheel.submodule_search_locations:
        sys.exit("cannot find NVSHMEM: set NVSHMEM_HOME, or install NVIDIA's wheel")
    return Path(next(iter(wheel.submodule_search_locations)))


def measure_nvshmem() -> dict[str, dict[str, float]]:
    home = nvshmem_home()
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/nvshmem"
        output(
            ["nvcc", "-std=c++17", "-O3", "-rdc=true", "-arch=native", "-o", program]
            + [f"{HERE}/nvshmem.cu", f"-I{home}/include", f"-L{home}/lib"]
            + ["-lnvshmem_device", "-l:libnvshmem_host.so.3", "-lcuda"]
            + [*mpi_flags("compile"), *mpi_flags("link")]
        )
        settings = {
            "LD_LIBRARY_PATH": f"{home}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}",
            "NVSHMEM_BOOTSTRAP": "MPI",
            "NVSHMEM_REMOTE_TRANSPORT": "none",
            "NVSHMEM_DISABLE_NCCL": "1",
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50",
        }
        figures: dict[str, dict[str, float]]
        figures = json.loads(output([*mpirun(2), program], settings).splitlines()[-1])
        return figures


def latency_bars(ours: Multipeer, theirs: dict[str, float]) -> list[Bar]:
    peer = "NVSHMEM put + signal"
    messages = ours.bench("pingpong", 8, 1024)
    bars = [
        Bar(f"send/recv, {size_name(n)}", "us", messages[n]["us"], peer, theirs[str(n)], ratio)
        for n, ratio in ((8, 0.4), (1024, 0.5))
    ]
    for n, row in ours.bench("pingpong", *LATENCY_SIZES, "--call", "putsignal").items():
        bars.append(Bar(f"put_signal, {size_name(n)}", "us", row["us"], peer, theirs[str(n)], 1))
    return bars


def bandwidth_bars(ours: Multipeer, theirs: dict[str, float]) -> list[Bar]:
    puts, messages = [], []
    for blocks in (1, 2, 4, 8, 16):
        work = f"{size_name(LARGE)}, {blocks} block{'s' if blocks > 1 else ''}"
        put, sent = (
            ours.bench(name, LARGE, LARGE, "--blocks", str(blocks))[LARGE]["gbps"]
            for name in ("put", "sendrecv")
        )
        if str(blocks) in theirs:
            puts.append(Bar(f"put, {work}", "GB/s", put, "NVSHMEM put", theirs[str(blocks)], 1.35))
        messages.append(Bar(f"send/recv, {work}", "GB/s", sent, "our put", put, 0.8))
    row = ours.bench("put", LARGE, LARGE)[LARGE]
    work = f"put, {size_name(LARGE)}, whole GPU"
    whole = Bar(work, "GB/s", row["gbps"], "cudaMemcpyAsync", row["memcpy_gbps"], 0.93)
    return [*puts, whole, *messages]


def main() -> None:
    ours = Multipeer(__doc__)
    with private_mps():
        theirs = measure_nvshmem()
        bars = latency_bars(ours, theirs["put_signal_us"])
        bars += bandwidth_bars(ours, theirs["put_gbps"])
    report(bars)


if __name__ == "__main__":
    main()
