import ctypes
import gc
import weakref

import numpy as np
import pytest
from rig import alone, job

import multipeer


def is_mapped(address):
    with open("/proc/self/maps") as maps:
        ranges = (line.split()[0].split("-") for line in maps if "memfd" in line)
        return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


@pytest.mark.parametrize("dtype", ["uint8", np.float16, np.dtype("int64"), np.bool_, "complex64"])
def test_an_array_is_the_window_itself(dtype):
    with alone() as t:
        window = t.new_window(256)
        array = np.from_dlpack(window.array(dtype, (2, 3), offset=32))
        assert (array.dtype, array.shape) == (np.dtype(dtype), (2, 3))
        assert array.ctypes.data == window.ptr + 32 and not array.any()
        array[1, 2] = 1
        assert ctypes.string_at(window.ptr + 32, array.nbytes) == array.tobytes()
        rest = np.from_dlpack(window.slice(64, 128).array(dtype))
        assert (rest.ctypes.data, rest.nbytes) == (window.ptr + 64, 128)


@pytest.mark.parametrize(
    ("args", "offset", "words"),
    [
        (("float24",), 0, "no dtype 'float24'"),
        (("int32", 17), 0, "does not fit"),
        (("int32", (-1, -1)), 0, "does not fit"),
        (("int32", 16), 4, "does not fit"),
        (("int32",), 2, "offset 2"),
        (("int32",), 68, "offset 68"),
        (("int32",), -4, "offset -4"),
    ],
)
def test_refuses_an_array_outside_the_window(args, offset, words):
    with alone() as t, pytest.raises(ValueError, match=words):
        t.new_window(64).array(*args, offset=offset)


def test_makes_no_copy():
    with alone() as t, pytest.raises(BufferError):
        np.from_dlpack(t.new_window(8).array(), copy=True)


def test_an_array_outlives_its_transport(monkeypatch):
    monkeypatch.setenv("MULTIPEER_SHARING", "fd")
    array = job(2, lambda t: np.from_dlpack(t.new_window(1 << 20).array())[5:])[0]
    gc.collect()
    array[:] = 7
    address = array.ctypes.data
    assert array.sum() == 7 * len(array) and is_mapped(address)
    del array
    assert not is_mapped(address)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_an_array_on_one_rank_keeps_the_window_on_all(max_version):
    def body(t):
        window = t.new_window(64)
        capsule = window.array().__dlpack__(max_version=max_version) if t.rank else None
        with pytest.raises(multipeer.Error, match="retained"):
            window.free()
        del capsule
        window.free()
        window.free()
        with pytest.raises(multipeer.ClosedError):
            np.from_dlpack(window.array())

    job(2, body)


@pytest.mark.parametrize("transport", ["nvl", "tcp"])
def test_peer_pointers(transport):
    def body(t):
        window = t.new_window(8)
        pointers = [window.peer_ptr(rank) for rank in range(t.size)]
        assert pointers[t.rank] == window.ptr
        if pointers[1 - t.rank]:
            ctypes.c_int64.from_address(pointers[1 - t.rank]).value = 10 + t.rank
        t.barrier()
        return np.from_dlpack(window.array("int64")).item()

    assert job(2, body, transport=transport) == ([11, 10] if transport == "nvl" else [0, 0])


def test_a_registered_array_is_held_until_its_window_is_freed():
    def body(t):
        array = np.full(100, t.rank + 1, "int32")
        window, alive = t.register(array), weakref.ref(array)
        multipeer.Communicator(t.world).all_reduce(array[50:])
        del array
        assert list(alive()) == [t.rank + 1] * 50 + [3] * 50
        with pytest.raises(ValueError, match="the one that you gave"):
            window.array()
        window.free()
        assert alive() is None

    job(2, body)


def test_a_refused_window_leaves_the_transport_working():
    def body(t):
        with pytest.raises(multipeer.BadArgumentError, match="size"):
            t.new_window(64 + t.rank)
        with pytest.raises(multipeer.BadArgumentError, match="multiple of 16"):
            t.register(np.zeros(64, "uint8")[1:])
        with pytest.raises(multipeer.BadArgumentError, match="out of range"):
            t.new_window(-1)
        assert t.new_window(64, multicast=True).fallback

    job(2, body)
