"""Prints what the all_reduce and all_to_all of CuPy's communicator give this process."""

import json
import sys

import cupy
from cupyx.distributed import init_process_group

if __name__ == "__main__":
    rank, ranks, port = int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[4])
    comm = init_process_group(ranks, rank, host="127.0.0.1", port=port)
    mine = 10.0 * rank + cupy.arange(ranks, dtype=cupy.float32)
    total, swapped = cupy.empty_like(mine), cupy.empty_like(mine)
    comm.all_reduce(mine, total)
    comm.all_to_all(mine[:, None], swapped[:, None])
    print(json.dumps([total.tolist(), swapped.tolist()]))
    comm.barrier()
    comm.stop()
