"""A Triton kernel, which needs a file of its own and the library installed."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rank"])
def tell_peers(parts, rank, COUNT: tl.constexpr):
    """Program p writes this rank's row of rank p's part."""
    part = tl.load(parts + tl.program_id(0)).to(tl.pointer_type(tl.int32))
    at = rank * COUNT + tl.arange(0, COUNT)
    tl.store(part + at, at)
