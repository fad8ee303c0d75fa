"""Two real processes, joined on loopback. Run as a script, this file is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import PartitionSpec as P

import jlogp


def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
    workers = [subprocess.Popen([sys.executable, __file__, address, str(rank)], env=env) for rank in range(2)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def worker(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh, rng = jax.make_mesh((2, 2), ("tp", "fsdp")), np.random.default_rng(0)  # The vocabulary spans the processes.
    hidden, kernel = rng.normal(size=(600, 8)).astype(np.float32), rng.normal(size=(8, 50)).astype(np.float32)
    labels = np.where(np.arange(600) < 250, -100, rng.integers(50, size=600))

    def total(hidden, kernel, labels):
        return jlogp.token_logprobs(jlogp.lazy_logits(hidden, kernel=kernel), labels).sum()

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    arguments = place(hidden, P("fsdp", "tp")), place(kernel, P("fsdp", "tp")), place(labels, P("fsdp"))
    actual = process_allgather(jax.jit(jax.grad(total, (0, 1)))(*arguments), tiled=True)
    p = np.exp(hidden.astype(np.float64) @ kernel)
    dz = ((labels[:, None] == np.arange(50)) - p / p.sum(1, keepdims=True)) * (labels >= 0)[:, None]
    np.testing.assert_allclose(actual[0], dz @ kernel.T, atol=1e-5)
    np.testing.assert_allclose(actual[1], hidden.T @ dz, atol=1e-4)


if __name__ == "__main__":
    worker(sys.argv[1], int(sys.argv[2]))
