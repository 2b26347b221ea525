"""One of two processes that each hold half of the data: `python -m tests.scale.worker INDEX PORT FOLDER`."""

import os
import sys
import threading
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

HEARTBEAT_SECONDS = 20


def fits(place):
    import jaxinfer as ji
    from tests import calls

    y, lengths = place(calls.GAPPY), place(calls.LENGTHS)
    return jax.tree.leaves(
        [
            ji.gmm.fit(calls.KEY, place(calls.X), 2, num_restarts=2, allow_missing=False).params,
            ji.hmm.fit_em(calls.HMM, y, lengths=lengths, **calls.FEW),
            ji.lgssm.fit_em(calls.LGSSM, y, lengths=lengths, **calls.FEW),
        ]
    )


def main(index, port, folder):
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        index,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    sharding = NamedSharding(jax.make_mesh((2,), ("items",)), PartitionSpec("items"))

    def place(x):
        return jax.make_array_from_process_local_data(sharding, np.split(x, 2)[index])

    np.savez(folder / f"{index}.npz", *fits(place))
    if index == 1:
        threading.Timer(0.5, os._exit, [9]).start()
    while True:
        jax.block_until_ready(fits(place))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
