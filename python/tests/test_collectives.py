import itertools
import threading

import numpy as np
import pytest
from rig import alone, job, shared

import multipeer

both_paths = pytest.mark.parametrize("transport", ["nvl", "tcp"])
RANKS = 3


def numbers(dtype, *shape):
    """Returns each rank's input. Their sums are exact in every type."""
    return np.random.default_rng(1).integers(-40, 40, (RANKS, *shape)).astype(dtype)


def bfloat16(values):
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


@both_paths
def test_reductions(transport):
    def body(t):
        comm = multipeer.Communicator(t.world, blocks=1)
        dtypes = ("float32", "float16", "int32", "int64")
        for dtype, op in itertools.product(dtypes, ("sum", "min", "max")):
            inputs = numbers(dtype, RANKS, 101)
            want = getattr(inputs, op)(axis=0)
            x, y = shared(t, np.stack([inputs[t.rank]] * 2))
            comm.reduce_scatter(y[0], x, op=op)
            assert (y[0] == want[t.rank]).all()
            comm.all_reduce(y, x, op=op)
            comm.all_reduce(x, op=op)
            assert (x == want).all() and (y == want).all()

        window = t.new_window(202)
        bits = np.from_dlpack(window.array("uint16"))
        bits[:] = bfloat16(numbers(int, 101)[t.rank])
        comm.all_reduce(window.array("bfloat16"))
        assert (from_bfloat16(bits) == numbers(int, 101).sum(axis=0)).all()

    job(RANKS, body, transport=transport)


@both_paths
def test_copies(transport):
    def body(t):
        comm, inputs = multipeer.Communicator(t.world), numbers("int16", RANKS, 20_001)
        x, y = shared(t, np.stack([inputs[t.rank]] * 2))
        comm.broadcast(y, x, root=2)
        assert (y == inputs[2]).all()
        comm.all_gather(y, x[1])
        assert (y == inputs[:, 1]).all()
        comm.all_to_all(x)
        assert (x == inputs[:, t.rank]).all()
        comm.barrier()
        comm.close()
        with pytest.raises(multipeer.ClosedError):
            comm.barrier()

    job(RANKS, body, transport=transport)


@both_paths
def test_every_operation_on_ordinary_arrays(transport):
    ops = {
        "prod": np.multiply,
        "band": np.bitwise_and,
        "bor": np.bitwise_or,
        "bxor": np.bitwise_xor,
    }

    def body(t):
        comm = multipeer.Communicator(t.world)
        for dtype, op in itertools.product(("int8", "uint8", "uint32", "uint64"), ops):
            inputs = numbers(dtype, 101)
            comm.all_reduce(x := inputs[t.rank].copy(), op=op)
            assert (x == ops[op].reduce(inputs, dtype=dtype)).all()
        inputs = numbers("float64", 30_001)
        comm.reduce(x := inputs[t.rank].copy(), op="avg", root=1)
        assert (x == (inputs.mean(axis=0) if t.rank == 1 else inputs[t.rank])).all()
        scale = t.rank / 2 if t.rank else np.zeros(1)
        comm.all_reduce(x, inputs[t.rank], scale=scale)
        assert (x == inputs[1] / 2 + inputs[2]).all()

    job(RANKS, body, transport=transport)


@both_paths
def test_gather_scatter_and_messages(transport):
    counts = np.array([[0, 2, 1], [3, 0, 0], [1, 1, 4]])

    def body(t):
        comm, inputs, me = multipeer.Communicator(t.world), numbers("int16", 6, 5), t.rank
        whole, piece = np.zeros_like(inputs) if me == 1 else None, np.zeros_like(inputs[0])
        comm.gather(whole, inputs[me], root=1)
        assert me != 1 or (whole == inputs).all()
        comm.scatter(piece, whole if whole is None else -whole, root=1)
        assert (piece == -inputs[me]).all()
        comm.send_recv([((me + 1) % RANKS, inputs[me])], [((me - 1) % RANKS, piece)])
        assert (piece == inputs[me - 1]).all()
        comm.all_to_all_sized(piece, inputs[me], counts[:, me], counts[me])
        want = np.concatenate([np.split(inputs[r], counts[r].cumsum())[me] for r in range(RANKS)])
        assert (piece[: len(want)] == want).all()

    job(RANKS, body, transport=transport)


def test_pieces_that_differ_in_size():
    counts, inputs = np.array([[0, 2, 1], [3, 0, 0], [1, 1, 4]]), numbers("int32", 6, 5)

    def body(t):
        comm, me = multipeer.Communicator(t.world), t.rank
        src, dst = shared(t, inputs[me]), shared(t, np.zeros((5, 5), "int32"))
        received, status = np.zeros(RANKS, "int64"), np.zeros(1, "int32")
        comm.all_to_all_v(dst[:4], src, counts[me], received, status=status)
        assert status.item() and not dst.any()
        comm.all_to_all_v(dst, src, counts[me], received, status=status)
        assert not status.item() and (received == counts[:, me]).all()
        pieces = [np.split(inputs[r], counts[r].cumsum())[me] for r in range(RANKS)]
        assert (dst[: received.sum()] == np.concatenate(pieces)).all()

    job(RANKS, body)


def test_sends_nothing_from_beyond_its_input():
    with alone() as t:
        comm, (dst, src) = multipeer.Communicator(t.world), shared(t, np.zeros((2, 4), "int32"))
        received, status = np.zeros(1, "int64"), np.zeros(1, "int32")
        comm.all_to_all_v(dst, src[:2], np.array([3]), received, status=status)
        assert status.item() == multipeer.Status.NO_ROOM


def test_names_the_rank_whose_call_differs():
    def body(t):
        comm, x = multipeer.Communicator(t.world), shared(t, np.zeros(64, "float32"))
        with pytest.raises(multipeer.Error) as caught:
            comm.all_reduce(x[:0] if t.rank == 2 else x)
        assert caught.value.rank == 2
        assert "(sum, 0 x float32), but ranks 0-1 called all_reduce(sum, 64 x" in str(caught.value)
        t.close()

    job(RANKS, body)


def test_refuses_two_threads_in_calls_at_once():
    """Rank 1 never calls, so whichever thread is first still waits when the other comes."""
    done = threading.Event()

    def body(t):
        comm, errors = multipeer.Communicator(t.world), []
        if t.rank == 1:
            assert done.wait(60)
            return t.close()

        def call():
            with pytest.raises(multipeer.Error) as caught:
                comm.barrier()
            errors.append(str(caught.value))

        other = threading.Thread(target=call)
        other.start()
        call()
        other.join()
        done.set()
        assert len(errors) == 2 and all("two threads" in error for error in errors)
        t.close()

    job(2, body)


def test_gives_the_grid_for_a_size():
    with alone() as t:
        comm = multipeer.Communicator(t.world, blocks=2)
        assert (comm.blocks(0), comm.blocks(8), comm.blocks(1 << 30)) == (1, 1, 2)
        with pytest.raises(multipeer.BadArgumentError):
            comm.blocks(1 << 63)
        comm.close()
        with pytest.raises(multipeer.ClosedError):
            comm.blocks(8)


def test_refuses_arrays_that_do_not_fit_the_call():
    def body(t):
        comm, x = multipeer.Communicator(t.world), shared(t, np.zeros(12, "float32"))
        for words, call in [
            ("dst holds int16", lambda: comm.all_reduce(x.view("int16"))),
            ("no bxor of f32", lambda: comm.all_reduce(x, op="bxor")),
            ("only a sum takes a scale", lambda: comm.all_reduce(x, op="max", scale=2)),
            ("scale has 8 bytes", lambda: comm.all_reduce(x[2:], scale=x[:2])),
            ("at most 6 rows", lambda: comm.all_to_all_sized(x[:6], x[6:], [3, 4], [3, 3])),
            ("out of range", lambda: comm.all_to_all_sized(x[:6], x[6:], [3, 3], [-1, 3])),
            ("a peer is 2", lambda: comm.send_recv([(2, x)])),
            ("src holds int32: give float32", lambda: comm.all_reduce(x[:6], x[6:].view("int32"))),
            ("no op 'mean'", lambda: comm.all_reduce(x, op="mean")),
            ("dst has 12 bytes, and the call needs 16", lambda: comm.all_gather(x[:3], x[10:])),
            ("src has 12 bytes, and the call needs 16", lambda: comm.reduce_scatter(x[10:], x[:3])),
            ("not make 2 equal pieces", lambda: comm.all_to_all(x[:3])),
            ("the root is 2", lambda: comm.broadcast(x, root=2)),
        ]:
            with pytest.raises(multipeer.BadArgumentError, match=words):
                call()
        comm.barrier()

    job(2, body)


@both_paths
def test_experts(transport):
    def body(t):
        layer = multipeer.Experts(
            multipeer.Communicator(t.world), experts=5, top_k=2, hidden=8, tokens=7
        )
        count, random = (7, 0, 4)[t.rank], np.random.default_rng(t.rank)
        values = random.integers(-4, 5, (7, 8))
        ids = random.integers(-1, 5, (count, 2))
        weights = random.integers(1, 3, (count, 2)).astype("float32")
        layer.dispatch(shared(t, bfloat16(values))[:count], ids, weights)
        routing = layer.routing()
        assert (routing.status, routing.sent) == (0, count)

        offsets, rows = (np.from_dlpack(w.array("int32")) for w in (layer.offsets, layer.rows))
        received, outputs = (
            np.from_dlpack(w.array("uint16")).reshape(-1, 8)
            for w in (layer.received, layer.outputs)
        )
        for i, expert in enumerate(layer.local):  # expert e multiplies by e + 1
            mine = slice(offsets[i], offsets[i + 1])
            outputs[mine] = bfloat16(from_bfloat16(received[rows[mine]]) * (expert + 1))
        layer.combine(sums := np.zeros((count, 8), "uint16"))
        scale = (weights * (ids + 1)).sum(axis=1, keepdims=True)
        assert (from_bfloat16(sums) == values[:count] * scale).all()

        with pytest.raises(multipeer.Error, match="still retained"):
            layer.close()
        layer.dispatch(bfloat16(values)[:count], ids, weights)  # the refusal has changed nothing
        del offsets, rows, received, outputs
        layer.close()
        return layer.local

    assert job(RANKS, body, transport=transport) == [range(2), range(2, 4), range(4, 5)]


@pytest.mark.parametrize(("tokens", "words"), [(4, "capacity is 3"), (1, "a second dispatch")])
def test_experts_raise_for_a_caller_who_reads_no_routing(tokens, words):
    with alone() as t:
        comm = multipeer.Communicator(t.world)
        layer = multipeer.Experts(comm, experts=2, top_k=1, hidden=8, tokens=4, capacity=3)
        rows = shared(t, np.zeros((tokens, 8), "uint16"))
        with pytest.raises(multipeer.Error, match=words):
            for _ in range(2):
                layer.dispatch(rows, np.zeros(tokens, "int64"), np.ones(tokens, "float32"))
        t.close()


def test_experts_refuse_what_does_not_fit():
    with alone() as t:
        comm = multipeer.Communicator(t.world)
        with pytest.raises(multipeer.BadArgumentError, match="the option hidden is 7"):
            multipeer.Experts(comm, experts=2, top_k=1, hidden=7, tokens=4)
        layer = multipeer.Experts(
            comm, experts=2, top_k=1, hidden=8, tokens=4, capacity=3, allow_failed_routing=True
        )
        tokens, out = shared(t, np.zeros((4, 8), "uint16")), np.zeros((3, 8), "uint16")
        ids, weights = np.zeros(4, "int64"), np.ones(4, "float32")
        with pytest.raises(ValueError, match="nothing has been dispatched"):
            layer.combine(out)
        with pytest.raises(ValueError, match="ids holds int32"):
            layer.dispatch(tokens, ids.astype("int32"), weights)
        with pytest.raises(ValueError, match="weights has 12 bytes"):
            layer.dispatch(tokens, ids, weights[:3])
        with pytest.raises(ValueError, match=r"give \(n, 8\)"):
            layer.dispatch(tokens.reshape(2, 16), ids, weights)
        layer.dispatch(tokens, ids, weights)
        routing = layer.routing()
        assert routing.status is multipeer.Status.NO_ROOM and routing.needed == 4
        layer.dispatch(tokens, ids + 2, weights)
        assert layer.routing().status is multipeer.Status.BAD_ARGUMENT
        with pytest.raises(ValueError, match="dst has 48 bytes"):
            layer.combine(out)
        layer = multipeer.Experts(comm, experts=2, top_k=2, hidden=8, tokens=4)
        with pytest.raises(ValueError, match=r"ids has shape \(2, 4\): give \(4, 2\)"):
            layer.dispatch(tokens, np.zeros((2, 4), "int64"), np.ones((4, 2), "float32"))
