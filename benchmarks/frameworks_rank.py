"""One rank of frameworks.py: a PyTorch program for NCCL, which does not know what serves its calls.

    frameworks_rank.py calls|steps RANK RANKS STORE

Rank 0 prints microseconds as JSON, by work.
"""

import datetime
import importlib
import json
import statistics
import sys
import time
from typing import Any

torch, dist = importlib.import_module("torch"), importlib.import_module("torch.distributed")

# 64 MiB of weights and a tiny batch, so that communication dominates a step.
LAYERS, WIDTH, BATCH = 4, 2048, 8
WARM_UP, SAMPLES, CALLS = 2, 7, 100


def host_time() -> float:
    x, seconds = torch.ones(256, device="cuda"), []
    for _ in range(WARM_UP + SAMPLES):
        start = time.perf_counter()
        for _ in range(CALLS):
            dist.all_reduce(x, dist.ReduceOp.AVG)
        seconds.append(time.perf_counter() - start)
        if not (x == 1).all():
            sys.exit("wrong data")
    return statistics.median(seconds[WARM_UP:]) / CALLS * 1e6


def model() -> Any:
    torch.manual_seed(1)
    layers = (torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(LAYERS))
    return torch.nn.Sequential(*layers)


def step_time(net: Any) -> float:
    serial = model()
    batches, seconds = torch.randn(dist.get_world_size(), BATCH, WIDTH, device="cuda"), []
    for _ in range(WARM_UP + SAMPLES):
        net.zero_grad()
        start = time.perf_counter()
        net(batches[dist.get_rank()]).square().mean().backward()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    serial(batches).square().mean().backward()
    got = next(net.parameters()).grad
    whole = got.full_tensor() if hasattr(got, "full_tensor") else got
    torch.testing.assert_close(whole, serial[0].weight.grad, rtol=1e-3, atol=1e-8)
    return statistics.median(seconds[WARM_UP:]) * 1e6


def sharded(net: Any) -> Any:
    for part in (*net, net):
        importlib.import_module("torch.distributed.fsdp").fully_shard(part)
    return net


def main() -> None:
    work, rank, ranks, store = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    torch.set_num_threads(1)
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store, datetime.timedelta(seconds=30), ranks, rank)
    times = {"call": host_time()}
    if work == "steps":
        times["DDP"] = step_time(torch.nn.parallel.DistributedDataParallel(model()))
        times["FSDP2"] = step_time(sharded(model()))
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(times))


if __name__ == "__main__":
    main()
