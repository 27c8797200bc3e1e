"""Prints what JAX's psum and all_to_all give this process."""

import json
import sys

import jax
import numpy as np

rank, ranks, port = int(sys.argv[1]), int(sys.argv[2]), sys.argv[4]
jax.distributed.initialize(f"127.0.0.1:{port}", ranks, rank, local_device_ids=[0])
mine = 10.0 * rank + np.arange(ranks, dtype=np.float32)[None]
total = jax.pmap(lambda x: jax.lax.psum(x, "ranks"), "ranks")(mine)
swapped = jax.pmap(lambda x: jax.lax.all_to_all(x, "ranks", 0, 0), "ranks")(mine)
print(json.dumps([np.ravel(x.addressable_data(0)).tolist() for x in (total, swapped)]))
