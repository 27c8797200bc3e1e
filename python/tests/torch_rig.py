"""Ranks that are processes with PyTorch. Importing it skips the tests if there is no PyTorch.

REQUIRE_GPU=1 makes every skip a failure.
"""

import datetime
import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

import multipeer


def skip(reason):
    if os.environ.get("REQUIRE_GPU"):
        pytest.fail(f"REQUIRE_GPU is set: {reason}")
    pytest.skip(reason, allow_module_level=True)


def need(module):
    if importlib.util.find_spec(module):
        return
    if not os.path.exists("/dev/nvidiactl"):
        skip(f"there is no GPU, and no {module} to stand in for one")
    if os.environ.get("CI"):
        pytest.fail(f"there is a GPU, so CI must install {module}")
    skip(f"{module} is not installed")


need("torch")
torch = importlib.import_module("torch")
dist = importlib.import_module("torch.distributed")


def need_gpu():
    if not torch.cuda.is_available():
        skip("there is no GPU")


def join(rank, size, store):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), size, rank)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.set_default_device("cuda")


class Processes:
    """One process for each rank of a gloo process group."""

    def __init__(self, size, folder):
        spawn = multiprocessing.get_context("spawn")
        self._pools = [
            ProcessPoolExecutor(1, spawn, join, (rank, size, folder / "store"))
            for rank in range(size)
        ]

    def run(self, function, *args):
        """Returns each rank's function(*args), or raises the exception of the rank at fault."""
        ranks = [pool.submit(function, *args) for pool in self._pools]
        if errors := [error for rank in ranks if (error := rank.exception())]:
            raise min(errors, key=lambda error: isinstance(error, multipeer.Error))
        return [rank.result() for rank in ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self._pools:
            pool.shutdown(wait=False)


def on_transport(body, transport):
    with multipeer.Transport.from_process_group(transport=transport) as t:
        assert (t.gpu is not None) == torch.cuda.is_available()
        body(t)
        t.barrier()


def same(t, got, want, what):
    t.sync()
    torch.testing.assert_close(got, want, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")
