"""Compares with PyTorch's own results on a GPU. With a CPU's PyTorch, most of it runs on the host.

The ranks are processes. Those that share a GPU need MPS.
"""

import functools
import itertools

import pytest
from rig import start
from torch_rig import Processes, need, need_gpu, on_transport, same, torch

import multipeer
from multipeer import _abi
from multipeer.torch import experts as autograd

RANKS, BLOCKS = 3, 4
TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)
# Elements of one piece: for the protocols of small and of large calls, with ragged ends.
COUNTS = (1, 1001, 300_007)
both_paths = pytest.mark.parametrize("transport", ["nvl", "tcp"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Processes(RANKS, tmp_path_factory.mktemp("job")) as ranks:
        yield lambda body, transport="nvl": ranks.run(on_transport, body, transport)


@pytest.fixture
def gpu():
    need_gpu()


def inputs(dtype, *shape):
    """Returns the input of every rank, the same on each."""
    torch.manual_seed(1)
    if dtype.is_floating_point:
        return (torch.randn(RANKS, *shape) * 4096).round().div(4096).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (RANKS, *shape)).to(dtype)


def reduced(x, op):
    if op != "sum":
        return getattr(x, f"a{op}")(0)
    # Floats are added in float32, which holds these sums exactly. Integers wrap.
    return functools.reduce(torch.add, x.float() if x.is_floating_point() else x).to(x.dtype)


def cases(t):
    """Yields all ranks' inputs, and two tensors in a window with a piece for each rank."""
    window = t.new_window(2 * RANKS * max(COUNTS) * 8)
    for dtype, count in itertools.product(TYPES, COUNTS):
        x, y = torch.from_dlpack(window.array(dtype, (2, RANKS, count)))
        assert (x.data_ptr(), x.dtype) == (window.ptr, dtype)
        yield inputs(dtype, RANKS, count), x, y


def reductions(t):
    comm, me = multipeer.Communicator(t.world, blocks=BLOCKS), t.rank
    for everyone, x, y in cases(t):
        for op in ("sum", "min", "max"):
            want, what = reduced(everyone, op), f"{op} of {x.dtype} {tuple(x.shape)}"
            comm.all_reduce(y.zero_(), x.copy_(everyone[me]), op=op)
            same(t, y, want, f"all-reduce, {what}")
            comm.reduce_scatter(y[0].zero_(), x, op=op)
            same(t, y[0], want[me], f"reduce-scatter, {what}")
            comm.all_reduce(x, op=op)
            same(t, x, want, f"all-reduce in place, {what}")
            comm.reduce_scatter(x[me], x.copy_(everyone[me]), op=op)
            same(t, x[me], want[me], f"reduce-scatter in place, {what}")


def ordinary_tensors(t):
    comm, me = multipeer.Communicator(t.world, blocks=BLOCKS), t.rank
    for dtype, count in itertools.product(TYPES, COUNTS):
        everyone = inputs(dtype, count)
        x = torch.empty(count + me, dtype=dtype)[me:].copy_(
            everyone[me]
        )  # each at its own alignment
        comm.all_gather(y := torch.empty_like(everyone), x)
        same(t, y, everyone, f"all-gather of {count} {dtype}")
        comm.all_reduce(x)
        same(t, x, reduced(everyone, "sum"), f"all-reduce of {count} {dtype}")
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        everyone = inputs(dtype, 1001)
        comm.all_reduce(x := everyone[me].clone(), op="avg")
        want = (everyone.float().sum(0) / RANKS).to(dtype)
        same(t, x.float(), want.float(), f"average of {dtype}")


def copies(t):
    comm, me = multipeer.Communicator(t.world, blocks=BLOCKS), t.rank
    for everyone, x, y in cases(t):
        count, what = x.shape[1], f"{x.dtype} {tuple(x.shape)}"
        comm.broadcast(y.zero_(), x.copy_(everyone[me]), root=1)
        same(t, y, everyone[1], f"broadcast of {what}")
        comm.all_gather(y.zero_(), x[2])
        same(t, y, everyone[:, 2], f"all-gather of {what}")
        comm.all_to_all(y.zero_(), x)
        same(t, y, everyone[:, me], f"all-to-all of {what}")

        counts, received = torch.randint(count + 1, (RANKS, RANKS)), torch.zeros(RANKS).long()
        comm.all_to_all_v(y.zero_().view(-1), x.view(-1), counts[me], received)
        same(t, received, counts[:, me], f"counts of an all-to-all-v of {what}")
        sent = (
            rows.flatten()[: sum(n)].split(n)
            for rows, n in zip(everyone, counts.tolist(), strict=True)
        )
        want = torch.cat([pieces[me] for pieces in sent])
        same(t, y.view(-1)[: len(want)], want, f"all-to-all-v of {what}")

        comm.all_to_all(x)
        same(t, x, everyone[:, me], f"all-to-all in place of {what}")
        comm.all_gather(x, x[me])
        same(t, x, everyone.diagonal().T, f"all-gather in place of {what}")
        comm.broadcast(x.copy_(everyone[me]), root=2)
        same(t, x, everyone[2], f"broadcast in place of {what}")
        comm.barrier()


def experts(t):
    total, top_k, hidden, most = 8, 3, 1024, 96
    comm = multipeer.Communicator(t.world, blocks=BLOCKS)
    layer = multipeer.Experts(comm, experts=total, top_k=top_k, hidden=hidden, tokens=most)
    tokens, received, outputs = (
        torch.from_dlpack(window.array(torch.bfloat16)).view(-1, hidden)
        for window in (t.new_window(most * hidden * 2), layer.received, layer.outputs)
    )
    offsets, rows = (torch.from_dlpack(w.array("int32")) for w in (layer.offsets, layer.rows))
    everyone, gains = inputs(torch.bfloat16, most, hidden), torch.randn(total, hidden).bfloat16()

    for counts in ((96, 96, 96), (1, 0, 57)):
        weights, ids = torch.randn(RANKS, most, total).softmax(-1).topk(top_k)
        ids[torch.rand(ids.shape) < 0.1] = -1
        n, x = counts[t.rank], everyone[t.rank]
        layer.dispatch(tokens.copy_(x)[:n], ids[t.rank, :n], weights[t.rank, :n])
        assert layer.routing()[:2] == (0, n)

        given = torch.arange(most) < torch.tensor(counts)[:, None]
        for i, expert in enumerate(layer.local):
            mine = slice(*offsets[i : i + 2].tolist())
            taken = received[rows[mine].long()]
            same(t, taken, everyone[given & (ids == expert).any(-1)], f"tokens of expert {expert}")
            outputs[mine] = taken * gains[expert]

        layer.combine(got := torch.empty(n, hidden, dtype=torch.bfloat16))
        t.sync()
        shares = (weights * (ids >= 0))[t.rank, :n, :, None]
        terms = shares * (x[:n, None] * gains[ids[t.rank, :n]]).float()
        # A rank's part of the sum may be rounded to bfloat16, and the whole sum is.
        assert ((got - terms.sum(1)).abs() <= terms.abs().sum(1) * 2**-7).all()


def experts_in_flight(t):
    comm, hidden, count = multipeer.Communicator(t.world, blocks=BLOCKS), 256, 5
    options = {"experts": RANKS, "top_k": 1, "hidden": hidden, "tokens": count, "batches": 2}
    layer = multipeer.Experts(comm, **options, grouped=True, alignment=4, blocks=2)
    everyone = inputs(torch.bfloat16, count, hidden)
    groups = everyone.float().view(RANKS, count, -1, 128)
    largest, most = groups.abs().amax(-1, keepdim=True), torch.tensor([448.0])
    cast = (groups * (most / largest)).to(torch.float8_e4m3fn).view(RANKS, count, hidden)
    scales, before = largest[..., 0] / most, (t.rank - 1) % RANKS
    ids, weights = torch.full((count, 1), (t.rank + 1) % RANKS), torch.full((count, 1), 2.0)

    layer.batches[0].dispatch(everyone[t.rank], ids, weights, fp8=True, send_only=True)
    layer.batches[1].dispatch(cast[t.rank], ids, weights, scales=scales[t.rank], send_only=True)
    sums = torch.empty(2, count, hidden, dtype=torch.bfloat16)
    for i, batch in enumerate(layer.batches):
        batch.receive()
        assert batch.routing().assignments == 8
        for window, want in (
            (batch.received, cast[before].view(torch.uint8)),
            (batch.scales, scales[before]),
            (batch.weights, weights),
            (batch.origins, torch.tensor([[before, n, 0, 0] for n in range(count)]).int()),
        ):
            same(t, torch.from_dlpack(window.array(want.dtype, want.shape)), want, f"batch {i}")
        torch.from_dlpack(batch.outputs.array("bfloat16", (count, hidden)))[:] = everyone[before]
        batch.combine(sums[i], weighted=i == 1, send_only=True)
    for i, batch in enumerate(layer.batches):
        batch.receive()
        same(t, sums[i], everyone[t.rank] * (i + 1), f"sums of batch {i}")


def expert_gradients(t):
    total, top_k, hidden, counts = 7, 3, 128, torch.tensor([9, 0, 4])
    comm = multipeer.Communicator(t.world, blocks=BLOCKS)
    given = torch.arange(9) < counts[:, None]
    own = slice(int(counts[: t.rank].sum()), int(counts[: t.rank + 1].sum()))
    tokens = inputs(torch.bfloat16, 9, hidden)[given]
    gains, target = torch.randn(total, hidden).bfloat16(), torch.randn(tokens.shape)
    weights, ids = torch.rand(2, len(tokens), top_k), torch.randint(-1, total, (2, 13, top_k))

    # Two layers share the buffers, so the first one's backward pass has only its handle.
    want = [leaf.double().requires_grad_() for leaf in (tokens, weights, gains)]
    x = want[0]
    for chosen, shares in zip(ids, want[1], strict=True):
        outputs = (x[:, None] * want[2][chosen]).sin()
        x = (outputs * (shares * (chosen >= 0))[..., None]).sum(1)
    (x * target).sum().backward()

    for options, fp8 in (({}, False), ({"grouped": True, "alignment": 4}, False), ({}, True)):
        layer = multipeer.Experts(
            comm, experts=total, top_k=top_k, hidden=hidden, tokens=9, **options
        )
        got = [leaf.clone().requires_grad_() for leaf in (tokens[own], weights[:, own], gains)]
        y = got[0]
        for chosen, shares in zip(ids[:, own], got[1], strict=True):
            sent = autograd.dispatch(layer, y, chosen, shares, fp8=fp8)
            parts = zip(sent.rows.split(sent.sizes), layer.local, strict=True)
            y = autograd.combine(torch.cat([(x * got[2][e]).sin() for x, e in parts]), sent)
        # The gradient of a part of a cat starts where the part does, at any address.
        joined = torch.cat([y.new_zeros(1), y.flatten()])
        (joined[1:].view_as(y) * target[own]).sum().backward()
        here = list(layer.local)
        for what, ours, theirs in (
            ("sums", y, x[own]),
            ("tokens", got[0].grad, want[0].grad[own]),
            ("weights", got[1].grad, want[1].grad[:, own]),
            ("experts", got[2].grad[here], want[2].grad[here]),
        ):
            assert (ours - theirs).norm() <= theirs.norm() * (0.15 if fp8 else 0.03), (what, fp8)
        layer.close()


@both_paths
@pytest.mark.parametrize(
    "body", [reductions, ordinary_tensors, copies, experts, experts_in_flight, expert_gradients]
)
def test_agrees_with_pytorch(job, body, transport):
    job(body, transport)


def odd_tensors(t):
    t.enable_calls()
    comm, freed = multipeer.Communicator(t.world, blocks=BLOCKS), torch.ones(4)
    freed.untyped_storage().resize_(0)
    for tensor, words in [
        (torch.ones(4, dtype=torch.complex64).conj(), "lazy view"),
        (torch.ones(4).to_sparse(), "dense tensor"),
        (torch.ones(1).expand(4), "not contiguous"),
        (freed, "has been freed"),
    ]:
        with pytest.raises(multipeer.BadArgumentError, match=words):
            t.world.send(t.rank, tensor)
        with pytest.raises(multipeer.BadArgumentError, match=words):
            comm.all_reduce(tensor)

    # Plain tensors are read in C. A view that negates lazily is not plain.
    plain, negated = torch.ones(4), torch.full((1,), 1j).conj().imag
    comm.all_reduce(torch.ones(4))  # the first call on a stream goes through Python
    assert comm._on_tensors(_abi.Collective.ALL_REDUCE, plain, plain) and (plain == t.size).all()
    with pytest.raises(multipeer.BadArgumentError, match="lazy view"):
        comm.all_reduce(negated)

    # The call keeps the memory of a tensor that is given another.
    stream, sent, got = t.new_stream(), torch.full((256,), 7.0), torch.zeros(256)
    t.sync()
    t.world.consume(t.rank, 0, stream=stream)
    t.world.send_recv(t.rank, sent, t.rank, got, channel=1, stream=stream)
    address, sent.data = sent.data_ptr(), torch.empty(0)
    others = [torch.empty(256) for _ in range(8)]
    t.world.signal(t.rank, 0, 1, add=True)
    stream.sync()
    assert address not in [other.data_ptr() for other in others] and (got == 7).all()


def test_takes_only_tensors_whose_memory_holds_their_values(job):
    job(odd_tensors)


def temporary_on_another_stream(t):
    t.enable_calls()
    side, got = torch.cuda.Stream(), torch.zeros(1 << 16)
    for value in (1.0, 2.0):
        sent = torch.full_like(got, value)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
        t.world.send_recv(t.rank, sent, t.rank, got, stream=side)
        del sent
        torch.full_like(got, -1)  # it would take the memory that has just been freed
        torch.cuda.synchronize()
        assert (got == value).all()


def cupy_beside_pytorch(t):
    import cupy

    cupy.cuda.Device(t.gpu).use()
    comm = multipeer.Communicator(t.world, blocks=BLOCKS)
    x = cupy.from_dlpack(t.new_window(4096).array("float32"))
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        for step in (1, 2):  # the first round also loads kernels, which waits
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(50_000_000)
            x.fill(step * (t.rank + 1))
            comm.all_reduce(x)
            assert (x.get() == 6 * step).all()


def current_stream(t):
    comm = multipeer.Communicator(t.world, blocks=BLOCKS)
    x = torch.from_dlpack(t.new_window(4096).array("float32"))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first round also loads PyTorch's kernels, which waits
            x.zero_()
            torch.cuda._sleep(50_000_000)  # a call on any other stream would overtake this
            comm.all_reduce(x.fill_(t.rank + 1))
            assert (x == 6).all()


def graph(t):
    comm = multipeer.Communicator(t.world, blocks=BLOCKS)
    x = torch.from_dlpack(t.new_window(4096).array("float32")).add_(1)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        comm.all_reduce(x.add_(1))
    captured.replay()
    captured.replay()
    assert (x == 21).all()


def registered_tensor(t):
    comm, x = multipeer.Communicator(t.world, blocks=BLOCKS), torch.full((1 << 16,), t.rank + 1.0)
    window = t.register(x)
    comm.all_reduce(x)
    assert (x == 6).all()
    with pytest.raises(ValueError, match="on the host"):
        comm.all_reduce(x.cpu())
    window.free()


SHIFT = """
#include <multipeer/device.cuh>

extern "C" __global__ void shift(multipeer::Handle h, multipeer::Window w, const int* src, long n) {
  auto next = h.peer((h.rank() + 1) % h.size()).channel(0);
  auto prev = h.peer((h.rank() + h.size() - 1) % h.size()).channel(0);
  if (!multipeer::send_recv(multipeer::this_block(), next, src, prev, w.data(), n)) return;
}
"""


def cupy_kernel(t):
    import cupy

    cupy.cuda.Device(t.gpu).use()
    shift = cupy.RawKernel(SHIFT, "shift", ("--std=c++17", f"-I{multipeer.include_dir()}"))
    shift.compile()
    window, src = t.new_window(1 << 20), cupy.full(1 << 18, t.rank + 1, "int32")
    got = cupy.from_dlpack(window.array("int32"))
    handles = t.world.device_handle().numpy(), window.handle().numpy()
    shift((1,), (256,), (*handles, src, window.size))
    assert (got.get() == (t.rank - 1) % RANKS + 1).all()
    multipeer.Communicator(t.world, blocks=BLOCKS).all_reduce(got)
    assert (got.get() == 6).all()


def pooled_cache(t):
    """Moves blocks of tensors from the library's allocator, by a list that a kernel has written."""
    t.enable_calls()
    blocks, block, pool = 64, 32 << 10, multipeer.torch_pool()
    with torch.cuda.use_mem_pool(pool):
        cache = torch.zeros(2, blocks, block // 4, dtype=torch.int32)
    cache[0] = torch.arange(blocks)[:, None] + 100 * t.rank
    places = torch.arange(blocks)
    ranges = torch.stack([blocks + places, places.flip(0), torch.ones_like(places)], 1) * block
    want = (places.flip(0)[:, None] + 100 * ((t.rank - 1) % RANKS)).int().expand_as(cache[1])
    t.sync()
    window = t.register(cache)
    assert all(window.peer_ptr(rank) for rank in range(RANKS))
    t.world.put_batch((t.rank + 1) % RANKS, window, window, ranges).wait()
    t.barrier()
    same(t, cache[1], want, "blocks from the peer")
    window.free()


def test_a_pool_of_the_librarys_allocator(gpu, job):
    job(pooled_cache)


PLUGGED_IN = """
import multipeer, torch
torch.cuda.memory.change_current_allocator(multipeer.torch_allocator())
x = torch.arange(1000, device="cuda")
for _ in range(10):
    x = x + 1  # frees the tensor that the kernel reads
print(int(x.cpu().sum()), torch.empty(0, device="cuda").numel())
"""


def test_the_allocator_can_replace_pytorchs(gpu):
    program = start(PLUGGED_IN)
    assert program.communicate()[0] == "509500 0\n"
    assert program.returncode == 0


@pytest.mark.parametrize(
    "body", [current_stream, graph, registered_tensor, temporary_on_another_stream]
)
def test_works_with_pytorch(gpu, job, body):
    job(body)


def test_a_cupy_kernel_takes_the_handle(gpu, job):
    need("cupy")
    job(cupy_kernel)


def test_a_cupy_array_is_ordered_on_its_own_stream(gpu, job):
    need("cupy")
    job(cupy_beside_pytorch)
