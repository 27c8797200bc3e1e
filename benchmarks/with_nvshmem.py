"""Builds NVSHMEM's programs, and says how to run their ranks on one GPU under MPS."""

import importlib.util
import os
import sys
from pathlib import Path

from harness import HERE, mpi_flags, output


def home() -> Path:
    if named := os.environ.get("NVSHMEM_HOME"):
        return Path(named)
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvshmem")
    if not wheel or not wheel.submodule_search_locations:
        sys.exit("cannot find NVSHMEM: set NVSHMEM_HOME, or install NVIDIA's wheel")
    return Path(next(iter(wheel.submodule_search_locations)))


def build(source: str, program: str | Path) -> None:
    # A block of 1,024 threads has 64 registers for each, in the functions that it calls too.
    output(
        ["nvcc", "-std=c++17", "-O3", "-rdc=true", "-arch=native", "-maxrregcount=64"]
        + ["-o", str(program), f"{HERE}/{source}", f"-I{home()}/include", f"-L{home()}/lib"]
        + ["-lnvshmem_device", "-l:libnvshmem_host.so.3", "-lcuda"]
        + [*mpi_flags("compile"), *mpi_flags("link")]
    )


def settings(ranks: int) -> dict[str, str]:
    """NVSHMEM allows collectives on a shared GPU only if the ranks' shares add up to no more."""
    return {
        "LD_LIBRARY_PATH": f"{home()}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}",
        "NVSHMEM_BOOTSTRAP": "MPI",
        "NVSHMEM_REMOTE_TRANSPORT": "none",
        "NVSHMEM_DISABLE_NCCL": "1",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(100 // ranks),
    }
