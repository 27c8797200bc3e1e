"""Passes an array from each rank to the next with a kernel of its own, and needs no GPU.

multipeer run -n 4 -- python shift.py
"""

from pathlib import Path

import numpy as np

import multipeer

BLOCKS, THREADS, SLICE = 4, 128, 1 << 20
SOURCE = Path(__file__).parent / "../shift/shift.cu"

with multipeer.Transport.from_env(device_kind="host") as t:
    shift = t.compile(SOURCE.read_text()).kernel("shift")
    src = np.full(BLOCKS * SLICE, t.rank + 1, np.uint8)
    dst = np.zeros_like(src)
    shift.launch(BLOCKS, THREADS, t.world, src, dst, SLICE, resident=True)

    prev = (t.rank - 1) % t.size
    if (dst != prev + 1).any():
        raise SystemExit(f"rank {t.rank} did not get rank {prev}'s data")
    print(f"rank {t.rank} got {dst.nbytes} bytes from rank {prev} over {t.link(prev)}")
