"""Trains a small transformer in several ways over NCCL, and prints the losses of each as JSON."""

import datetime
import json
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils import data

WORDS, WIDTH, LENGTH, BATCH, STEPS = 64, 64, 16, 8, 8


def model():
    torch.manual_seed(1)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 128, 0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).cuda()


def batches():
    torch.manual_seed(2)
    texts = torch.randint(WORDS, (dist.get_world_size() * BATCH * STEPS, LENGTH))
    sampler = data.DistributedSampler(texts, shuffle=False)
    return data.DataLoader(texts, BATCH, sampler=sampler, num_workers=2, pin_memory=True)


def train(net):
    optimizer, losses = torch.optim.SGD(net.parameters(), lr=0.5), []
    for batch in batches():
        text = batch.cuda(non_blocking=True)
        loss = nn.functional.cross_entropy(net(text).transpose(1, 2), (text + 1) % WORDS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        losses.append(loss.item())
    return losses


def ddp():
    return train(nn.parallel.DistributedDataParallel(model(), bucket_cap_mb=0.1))


def fsdp2():
    net = model()
    for part in (*net[1:-1], net):
        fully_shard(part)
    return train(net)


def descend(x):
    dist.all_reduce(total := x.square(), dist.ReduceOp.AVG)
    return x - 0.1 * total


def start():
    return torch.linspace(0, 1 / (1 + dist.get_rank()), 1 << 16, device="cuda")


def compiled():
    x, step = start(), torch.compile(descend, fullgraph=True)
    return [(x := step(x)).mean().item() for _ in range(STEPS)]


def graph():
    x, captured = descend(start()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        x.copy_(descend(x))
    return [captured.replay() or x.mean().item() for _ in range(STEPS)]


if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("nccl", f"file://{folder}/store", timeout, ranks, rank)
    results = {way.__name__: way() for way in (ddp, fsdp2, compiled, graph)}
    dist.destroy_process_group()
    print(json.dumps(results))
