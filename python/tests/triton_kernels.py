"""Triton kernels, which need a file of their own and the library installed."""

import triton
import triton.language as tl

import multipeer.triton as mp


@triton.jit(do_not_specialize=["rank"])
def tell_peers(parts, rank, COUNT: tl.constexpr):
    """Program p writes this rank's row of rank p's part."""
    part = tl.load(parts + tl.program_id(0)).to(tl.pointer_type(tl.int32))
    at = rank * COUNT + tl.arange(0, COUNT)
    tl.store(part + at, at)


@mp.linked
@triton.jit(do_not_specialize=["rank"])
def add_rows(team, window, rows, flag, mine, sums, rank, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """Program p sends rank p a row that it has just stored, and then adds up all that have come."""
    peer, at = tl.program_id(0), tl.arange(0, COUNT)
    tl.store(mine + peer * COUNT + at, at * (rank + 1) + peer)
    mp.put(team, window, peer, rows + rank * COUNT, mine + peer * COUNT, COUNT)
    mp.signal(team, window, peer, flag, 1, add=True)
    if not mp.wait(team, flag, SIZE):
        return
    come = tl.arange(0, 4)[:, None]
    tl.store(sums + peer * COUNT + at, tl.sum(tl.load(rows + come * COUNT + at, come < SIZE, 0), 0))


@mp.linked
@triton.jit(do_not_specialize=["rank"])
def fetch_row(team, window, rows, flag, out, rank, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """Fills its first row, gets the next rank's, and tells that rank so."""
    at, peer = tl.arange(0, COUNT), (rank + 1) % SIZE
    tl.store(rows + at, at - rank)
    mp.barrier(team)
    mp.get(team, window, peer, out, rows, COUNT)
    tl.store(out + at, tl.load(out + at) * 2)
    mp.signal(team, window, peer, flag, -rank - 1)
    mp.flush(team)
    mp.wait(team, flag, 0, "lt")


@mp.linked
@triton.jit
def wait_in_vain(team, flag, out):
    tl.store(out, mp.wait(team, flag, 5, "eq").to(tl.int32))


@mp.linked
@triton.jit
def multiply_as_they_come(team, flags, tiles, out, count):
    """Adds up the squares of some matrices, each of which has a flag."""
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for i in range(count):
        mp.wait(team, flags + i, 1)
        tile = tl.load(tiles + i * 4096 + at)
        total += tl.dot(tile, tile)
    tl.make_tensor_descriptor(out, [64, 64], [64, 1], [64, 64]).store([0, 0], total)
    mp.barrier(team)


@mp.linked
@triton.jit
def specialised(tiles):
    """Triton gives it more warps than it is asked to."""
    whole = tl.make_tensor_descriptor(tiles, [128, 1024], [1024, 1], [128, 128])
    total = tl.zeros((128, 128), tl.float32)
    for at in tl.range(0, 1024, 128, warp_specialize=True):
        total = tl.dot(whole.load([0, at]), whole.load([0, 896 - at]).T, total)
    whole.store([0, 0], total.to(tl.float16))
