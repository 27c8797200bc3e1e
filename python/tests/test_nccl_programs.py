"""Programs for NCCL, which do not mention multipeer, under with-multipeer on a GPU."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from rig import need_gpu

import multipeer

RANKS = 2
SETTINGS = {
    "MULTIPEER_DEBUG": "info",
    "MULTIPEER_WAIT_TIMEOUT": "40s",
    "NCCL_DEBUG": "WARN",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def run(program, library, path):
    """Returns what each rank has printed last."""
    preload = Path(multipeer.library_path()).parents[1] / "bin/with-multipeer"
    command = ["sh", preload] if library == "multipeer" else []
    command += [sys.executable, Path(__file__).parent / "for_nccl" / program]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def rank(number):
        host = f"host{number * (path == 'tcp')}"
        done = subprocess.run(
            [*command, str(number), str(RANKS), folder, str(port)],
            env={**os.environ, **SETTINGS, "MULTIPEER_HOST_ID": host, "NCCL_HOSTID": host},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert ("connected" in done.stderr) == (library == "multipeer"), done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(rank, range(RANKS)))


def test_a_transformer_learns_as_over_nccl():
    need_gpu("torch")
    jobs = [("nccl", "tcp"), ("multipeer", "tcp"), ("multipeer", "mapped")]
    with ThreadPoolExecutor() as pool:
        want, *ours = pool.map(lambda job: run("transformer.py", *job)[0], jobs)
    for way, losses in want.items():
        assert losses[-1] < 0.9 * losses[0], way
        assert [got[way] for got in ours] == [pytest.approx(losses, rel=1e-4)] * len(ours), way


@pytest.mark.parametrize("path", ["mapped", "tcp"])
@pytest.mark.parametrize("framework", ["jax", "cupy"])
def test_sums_and_swaps(framework, path):
    need_gpu(framework)
    got = run(f"{framework}_job.py", "multipeer", path)
    assert got == [[[10, 12], [0, 10]], [[10, 12], [1, 11]]]
