"""Log-probs and gradients with the head split over a mesh, checked against one device.

    pip install .
    python examples/vocab_parallel.py

Uses the accelerators that are there, or else 8 CPU devices.
"""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jlogp

BATCH, LENGTH, WIDTH, TOKENS = 8, 64, 256, 32_003


def loss(hidden, table, labels, layout):
    logits = jlogp.lazy_logits(hidden, embedding=table)
    return -jlogp.token_logprobs(logits, labels, vocab_size=layout).mean()  # The split is read from the arrays.


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)  # Counts only where there is no accelerator.
    fsdp = 2 if jax.device_count() % 4 == 0 else 1
    mesh = jax.make_mesh((fsdp, jax.device_count() // fsdp), ("fsdp", "tp"))
    layout = jlogp.VocabLayout(TOKENS - 3, added_size=3, num_shards=mesh.shape["tp"])

    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (BATCH, LENGTH, WIDTH))
    table = jax.random.normal(keys[1], (layout.padded_size, WIDTH)) / WIDTH**0.5
    labels = jax.random.randint(keys[2], (BATCH, LENGTH), 0, TOKENS)
    specs = P("fsdp"), P("tp", "fsdp"), P("fsdp")
    sharded = jax.device_put((hidden, table, labels), tuple(jax.NamedSharding(mesh, spec) for spec in specs))

    step = jax.jit(jax.value_and_grad(loss, argnums=(0, 1)), static_argnums=3)
    value, grads = step(*sharded, layout)
    wanted, wanted_grads = step(hidden, table, labels, layout)

    print(f"{jax.devices()[0].device_kind} mesh {dict(mesh.shape)}: loss {value:.6f}; on one device {wanted:.6f}")
    for name, grad, alone in zip(("hidden", "table"), grads, wanted_grads, strict=True):
        error = jnp.abs(jax.device_get(grad) - alone).max() / jnp.abs(alone).max()
        print(f"gradient of {name}: sharded {grad.sharding.spec}, differs by {error:.0e}")


if __name__ == "__main__":
    main()
