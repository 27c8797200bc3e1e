"""Triton's kernels. The ranks are processes, and those that share a GPU need MPS."""

import re
import runpy
import tempfile
import types
from pathlib import Path

import pytest
from torch_rig import Processes, need, need_gpu, on_transport, same, torch

import multipeer

need("triton")
RANKS = 3


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    need_gpu()
    with Processes(RANKS, tmp_path_factory.mktemp("job")) as ranks:
        yield lambda body, transport="nvl": ranks.run(on_transport, body, transport)


def triton_kernel(t):
    from triton_kernels import tell_peers

    t.enable_calls()
    window = t.new_window(RANKS * 128 * 4)
    got = torch.from_dlpack(window.array("int32", (RANKS, 128)))
    parts = [window.peer_ptr(rank) for rank in range(t.size)]
    tell_peers[(RANKS,)](torch.tensor(parts), t.rank, COUNT=128)
    t.world.barrier()
    same(t, got, torch.arange(RANKS * 128).int().view(RANKS, 128), "stores from the peers")


def triton_calls(t):
    from triton_kernels import add_rows, fetch_row

    from multipeer.triton import handle

    count = 1 << 12
    window = t.new_window(16 + RANKS * count * 4)
    flags = torch.from_dlpack(window.array("int64", 2))
    rows = torch.from_dlpack(window.array("int32", offset=16))
    mine, sums = torch.zeros(2, RANKS, count, dtype=torch.int32)
    handles, at = (handle(t.world), handle(window)), torch.arange(count).int()
    add_rows[(RANKS,)](*handles, rows, flags, mine, sums, t.rank, RANKS, count, num_warps=32)
    same(t, sums, (at * 6 + RANKS * t.rank).expand_as(sums), "sums of the rows that came")
    fetch_row[(1,)](*handles, rows, flags[1:], mine, t.rank, RANKS, count)
    same(t, mine[0], 2 * (at - (t.rank + 1) % RANKS), "the next rank's row")
    assert flags.tolist() == [RANKS, -((t.rank - 1) % RANKS) - 1]


def triton_example(t):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:  # Triton reads a kernel's file
        file.write(re.findall(r"### Triton.*?```python(.*?)```", manual, re.DOTALL)[0])
        file.flush()
        words = runpy.run_path(file.name, {"t": t})["words"]
    same(t, words, torch.tensor([RANKS, *range(RANKS)]), "the ranks' greetings")


def triton_deadline(_):
    from triton_kernels import wait_in_vain

    from multipeer.triton import handle

    flag, ok = torch.tensor([0]), torch.tensor([1]).int()
    t = multipeer.Transport.from_process_group(on_failure="raise", wait_timeout=0.5)
    with pytest.raises(multipeer.FaultError, match=r"timed out .*wanted 5, saw 0"), t:
        wait_in_vain[(1,)](handle(t.world), flag, ok)
    assert ok.item() == 0


def test_a_triton_kernel_takes_peer_pointers(job):
    job(triton_kernel)


@pytest.mark.parametrize("transport", ["nvl", "tcp"])
@pytest.mark.parametrize("body", [triton_calls, triton_example])
def test_a_triton_kernel_makes_calls(job, body, transport):
    job(body, transport)


def test_a_triton_kernels_wait_has_a_deadline(job):
    job(triton_deadline)


@pytest.fixture
def compile_for_hopper(monkeypatch):
    """Compiles as a launch does, with no GPU. The function returns the code of each stage."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = types.SimpleNamespace(
        get_current_device=lambda: -1,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    def compile_for(kernel, *args, **options):
        args = [triton.MockTensor(arg) if isinstance(arg, torch.dtype) else arg for arg in args]
        return kernel.run(*args, grid=(1,), warmup=True, **options).asm

    return compile_for


def test_no_load_starts_ahead_of_a_call_and_no_store_ends_after_it(compile_for_hopper):
    from triton_kernels import multiply_as_they_come

    args = torch.int64, torch.int64, torch.float16, torch.float32, 5
    code = compile_for_hopper(multiply_as_they_come, *args)
    loads = re.findall(r"multipeer_wait|tt\.load|async_copy", code["ttgir"])
    assert loads == ["multipeer_wait", "tt.load"]
    kernel = code["ptx"].partition(".entry")[2]
    steps = re.findall(r"mp_triton_\w+|async\.global|bulk\.tensor|bulk\.wait_group 0", kernel)
    assert steps[-4:] == ["bulk.tensor", "bulk.wait_group 0", "mp_triton_barrier", "async.global"]


def test_a_program_must_be_one_block_of_like_warps(compile_for_hopper):
    from triton_kernels import specialised, wait_in_vain

    with pytest.raises(multipeer.NotSupportedError, match="num_ctas"):
        compile_for_hopper(wait_in_vain, torch.int64, torch.int64, torch.int32, num_ctas=2)
    with pytest.raises(multipeer.NotSupportedError, match="warp_specialize"):
        compile_for_hopper(specialised, torch.float16)


def test_a_linked_kernel_keeps_its_other_libraries(compile_for_hopper, tmp_path):
    from triton_kernels import wait_in_vain

    args, libraries = (torch.int64, torch.int64, torch.int32), {"own": str(tmp_path / "absent.ll")}
    with pytest.raises(FileNotFoundError, match="absent.ll"):
        compile_for_hopper(wait_in_vain, *args, extern_libs=libraries)
