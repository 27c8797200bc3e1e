"""Measures puts of 8 B from many threads. It runs as two ranks, and needs PyTorch and a GPU.

Rank 0 prints millions of puts a second as JSON: where a warp's words lie together, and apart.
"""

import importlib
import json
import statistics
import sys
import time
from typing import Any

torch, multipeer = importlib.import_module("torch"), importlib.import_module("multipeer")

BLOCKS, THREADS, ROUNDS, SAMPLES = 16, 128, 32, 5
WORDS = BLOCKS * THREADS * ROUNDS
SOURCE = """
#include <multipeer/device.cuh>
extern "C" __global__ void words(multipeer::Handle h, multipeer::Window w, int rounds, int step) {
  const multipeer::Peer peer = h.peer(1);
  const multipeer::Channel channel = peer.channel(blockIdx.x % h.channels());
  for (int round = 0; round < rounds; ++round) {
    const size_t at = 8 * step * ((round * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x);
    if (!channel.put_async(multipeer::this_thread(), w, at, w, at, 8)) return;
  }
  if (!peer.flush(multipeer::this_block())) return;
}
"""


def millions_a_second(t: Any, kernel: Any, window: Any, step: int) -> float:
    words, seconds = torch.from_dlpack(window.array(torch.int64))[::step][:WORDS], []
    for sample in range(1 + SAMPLES):
        want = torch.arange(WORDS, device="cuda") + sample
        words.copy_(want if t.rank == 0 else -want)
        t.sync()
        t.barrier()
        start = time.perf_counter()
        if t.rank == 0:
            kernel.launch(BLOCKS, THREADS, t.world, window, ROUNDS, step)
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        t.barrier()
        if not words.equal(want):
            sys.exit("wrong data")
    return WORDS / statistics.median(seconds[1:]) / 1e6


def main() -> None:
    torch.cuda.init()
    with multipeer.Transport.from_env(wait_timeout=20) as t:
        kernel, window = t.compile(SOURCE).kernel("words"), t.new_window(2 * 8 * WORDS)
        steps = {"together": 1, "apart": 2}
        rates = {name: millions_a_second(t, kernel, window, step) for name, step in steps.items()}
        if t.rank == 0:
            print(json.dumps(rates))


if __name__ == "__main__":
    main()
