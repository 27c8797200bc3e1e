"""Builds NVSHMEM's programs, and says how to run their ranks on one GPU under MPS.

As a script it builds them all into the folder named, for the other scripts' --nvshmem.
"""

import argparse
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import HERE, mpi_flags, output


def home() -> Path:
    if named := os.environ.get("NVSHMEM_HOME"):
        return Path(named)
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvshmem")
    if not wheel or not wheel.submodule_search_locations:
        sys.exit("cannot find NVSHMEM: set NVSHMEM_HOME, or install NVIDIA's wheel")
    return Path(next(iter(wheel.submodule_search_locations)))


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nvshmem", type=Path, help="a folder that keeps NVSHMEM's programs")


def program(folder: Path, name: str, ours: Path | None = None) -> str:
    """Returns the path of a program, which it builds unless the folder has it. With `ours`, a
    prefix of multipeer, it is built against that."""
    path = folder.resolve() / (f"{name}-on-multipeer" if ours else name)
    if path.exists():
        return str(path)
    folder.mkdir(parents=True, exist_ok=True)
    library = ours.resolve() / "lib/multipeer/nvshmem" if ours else home()
    host = "libmultipeer_nvshmem.so.1" if ours else "libnvshmem_host.so.3"
    # A block of 1,024 threads has 64 registers for each, in the functions that it calls too.
    output(
        ["nvcc", "-std=c++17", "-O3", "-rdc=true", "-arch=native", "-maxrregcount=64"]
        + ["-o", str(path), f"{HERE}/{name}.cu", f"-I{library}/include", f"-L{library}/lib"]
        + ["-lnvshmem_device", f"-l:{host}", "-lcuda", f"-Xlinker=-rpath,{library}/lib"]
        + [*mpi_flags("compile"), *mpi_flags("link")]
    )
    return str(path)


def settings(ranks: int) -> dict[str, str]:
    """NVSHMEM allows collectives on a shared GPU only if the ranks' shares add up to no more."""
    return {
        "LD_LIBRARY_PATH": f"{home()}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}",
        "NVSHMEM_BOOTSTRAP": "MPI",
        "NVSHMEM_REMOTE_TRANSPORT": "none",
        "NVSHMEM_DISABLE_NCCL": "1",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(100 // ranks),
    }


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        names = [source.stem for source in HERE.glob("nvshmem*.cu")]
        print(*pool.map(partial(program, Path(sys.argv[1])), names), sep="\n")
