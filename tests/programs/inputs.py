"""The arrays that every program reads. They have one set of tiny shapes, so that programs meet in JAX's caches."""

import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

TOKENS = (2, 3)
WIDTH = 5
COLUMNS = 20
VOCAB_SIZE = 16

# These belong to a model. There are two models, and the names of the second one's arrays end in "2".
_MODEL = {
    "logits": ((*TOKENS, COLUMNS), P("data", None, "model")),
    "hidden": ((*TOKENS, WIDTH), P("data", None, None)),
    "kernel": ((WIDTH, COLUMNS), P(None, "model")),
    "embedding": ((COLUMNS, WIDTH), P("model", None)),
    "gain": ((WIDTH,), P(None)),
    "bias": ((COLUMNS,), P("model")),
    "lora_a": ((2, WIDTH, 2), P(None, None, None)),
    "lora_b": ((2, 2, COLUMNS), P(None, None, "model")),
    "lora_scale": ((2,), P(None)),
}
_FLOATS = {
    **_MODEL,
    **{f"{name}2": entry for name, entry in _MODEL.items()},
    "temperature": (TOKENS, P("data", None)),
    "advantages": (TOKENS, P("data", None)),
    "coefficient": ((), P()),
}
_rng = np.random.default_rng(0)

VALUES = {name: np.float32(_rng.normal(size=shape) * 0.7) for name, (shape, _) in _FLOATS.items()} | {
    "temperature": np.float32(_rng.uniform(0.9, 1.6, TOKENS)),
    "labels": np.int32([[3, 15, -100], [9, 0, 12]]),
    "ids": np.int32([[[1, 14, -1], [15, 2, 2], [4, 5, 6]], [[-1, 10, 7], [8, 13, 11], [0, -1, 12]]]),
    "mask": np.bool_([[1, 0, 1], [1, 1, 1]]),
    "adapter_ids": np.int32([1, -1]),
    "seed": np.int32(0),
    "flag": np.bool_(True),
}
SPECS = {name: spec for name, (_, spec) in _FLOATS.items()} | {
    "labels": P("data", None),
    "ids": P("data", None, None),
    "mask": P("data", None),
    "adapter_ids": P("data"),
    "seed": P(),
    "flag": P(),
}

# A gradient is compared through its dot product with a random direction, which is also forward mode's tangent.
DIRECTIONS = {name: np.float32(_rng.uniform(-1, 1, shape)) for name, (shape, _) in _FLOATS.items()}
_WEIGHTS = np.float32(_rng.uniform(0.3, 1, (*TOKENS, COLUMNS)) * _rng.choice([-1, 1], (*TOKENS, COLUMNS)))
_WEIGHTS[1, 1] = 0  # One live token has no cotangent.

# These weigh the results of the examples of a `vmap` and of the steps of a `scan`.
EXAMPLE_WEIGHTS = np.float32([1, -0.6, 0.8])
STEP_WEIGHTS = np.float32([0.7, 1])


def weighted_sum(x):
    """Reduce a result to a scalar, so that each of its elements gets a different cotangent."""
    if x.ndim == 0:
        return x
    return (x * (_WEIGHTS[..., 0] if x.ndim == 2 else _WEIGHTS[..., : x.shape[-1]])).sum()


def example(name, x, index, local=lambda name, x: x):
    """The value of an input in one example of a batch. `local` takes this device's part of a whole array."""
    if index == 0:
        return x
    if name in DIRECTIONS:
        return x + local(name, np.float32(0.15 * index * np.cos(7 * index * DIRECTIONS[name])))
    if name == "flag":
        return ~x if index % 2 else x
    if name == "seed":
        return x + index
    if name == "adapter_ids":
        return (x + index + 1) % 3 - 1
    return jnp.roll(x, index, axis=1)


def constant(name):
    """What a call reads where it closes over a NumPy array, as it might for a frozen reference model."""
    return np.float32(VALUES[name] + 0.2 * DIRECTIONS[name]) if name in DIRECTIONS else VALUES[name]


def other_model(name):
    return f"{name}2" if name in _MODEL else name.removesuffix("2")


def vocab_dimension(name):
    spec = tuple(SPECS[name])
    return spec.index("model") if "model" in spec else None
