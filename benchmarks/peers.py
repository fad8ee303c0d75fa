"""Other ways to a token's log-prob, each in the settings that it runs fastest with."""

import functools
import importlib.util
import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Way

JAX_PEERS = ["optax", "scan", "tokamax", "jax-cce"]
LAYOUTS = ("embedding", "kernel")
# The winners of a wider sweep on a CPU: scan 64 to 512 rows, tokamax 256 to 1024 rows, and 512 to 4096 columns.
SCAN_SETTINGS = list(itertools.product((256, 512), LAYOUTS))
TOKAMAX_COLUMNS = (1024, 2048)
CCE_COLUMNS = (1024,)


def full_logits(hidden: jax.Array, head: jax.Array, layout: str) -> jax.Array:
    subscripts = "...d,dv->...v" if layout == "kernel" else "...d,vd->...v"
    return jnp.einsum(subscripts, hidden, head, preferred_element_type=jnp.float32)


def in_chunks(fn: Callable, rows: int, *arrays: jax.Array) -> Any:
    """A `lax.scan` of `fn` over chunks of rows, each recomputed in the backward pass."""
    return jax.lax.map(lambda chunk: jax.checkpoint(fn)(*chunk), arrays, batch_size=rows)


def optax_logprobs(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, -optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels), 0)


def lazy_peers() -> dict[str, tuple[Callable, str]]:
    """Each peer's `fn(hidden, head, labels, mask) -> logprobs`, and the layout of the head that it takes."""
    found = {}
    for layout in LAYOUTS:
        found[f"optax/{layout}"] = functools.partial(_optax, layout), layout
    for rows, layout in SCAN_SETTINGS:
        found[f"scan/{rows} {layout}"] = functools.partial(_scan, layout, rows), layout
    if _installed("tokamax"):
        for columns in TOKAMAX_COLUMNS:
            found[f"tokamax/{columns}"] = functools.partial(_tokamax, columns), "kernel"
    if _installed("jax_cce"):
        for columns in CCE_COLUMNS:
            found[f"jax-cce/{columns}"] = functools.partial(_cce_total, columns), "embedding"
    return found


def torch_way(inputs: tuple[jax.Array, ...], labels: jax.Array, mask: jax.Array, gradients: int) -> Way:
    """`torch.compile` on `(logits,)` or `(hidden, embedding)`, differentiated in the first `gradients` of them."""
    import torch

    @torch.compile(dynamic=False)
    def logprobs(tensors, labels, mask):
        logits = tensors[0] if len(tensors) == 1 else tensors[0] @ tensors[1].T
        return -torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none") * mask

    def run(tensors, labels, mask):
        if not gradients:
            return logprobs(tensors, labels, mask)
        total = logprobs(tensors, labels, mask).sum()
        return total, torch.autograd.grad(total, tensors[:gradients])

    def view(outputs):
        return jax.tree.map(lambda tensor: np.asarray(tensor.detach().float().cpu()), outputs)

    torch.compiler.reset()  # or it falls back to eager after a few cells
    tensors = [torch.from_dlpack(x).clone().requires_grad_(i < gradients) for i, x in enumerate(inputs)]
    return Way(run, tensors, torch.from_dlpack(labels).long(), torch.from_dlpack(mask), jit=False, view=view)


def _optax(layout, hidden, head, labels, mask):
    return optax_logprobs(full_logits(hidden, head, layout), labels, mask)


def _scan(layout, rows, hidden, head, labels, mask):
    return in_chunks(lambda h, y, m: _optax(layout, h, head, y, m), rows, hidden, labels, mask)


def _tokamax(columns, hidden, kernel, labels, mask):
    # The public function runs this op, but has no way to set its block sizes.
    from tokamax._src.ops.linear_softmax_cross_entropy_loss import chunked_xla

    rows = 128 * math.ceil(len(hidden) / math.ceil(len(hidden) / 1024) / 128)  # up to 1024, with the least padding
    config = chunked_xla.Config(b_block_size=rows, v_block_size=columns)
    op = chunked_xla.ChunkedXlaLinearSoftmaxCrossEntropyLoss(config=config)
    return jnp.where(mask, -op(hidden, labels, kernel, reduction="none"), 0)


def _cce_total(columns, hidden, embedding, labels, mask):
    """jax-cce has only an unmasked mean, so this is the sum. A zeroed row adds log V to it and has no gradient."""
    import jax_cce

    mean = jax_cce.linear_cross_entropy(jnp.where(mask[:, None], hidden, 0), embedding, labels, chunk_size=columns)
    return (~mask).sum() * np.log(len(embedding)) - mean * len(labels)


@functools.cache
def _installed(module: str) -> bool:
    if not (found := importlib.util.find_spec(module) is not None):
        print(f"{module} is not installed, so it is left out.", file=sys.stderr)
    return found
