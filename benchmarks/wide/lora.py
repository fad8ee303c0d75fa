"""The LoRA layers and `merge_lora`. A kind is the flavour of Flax, and what has an id of its own."""

import dataclasses
import itertools
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jlogp
from benchmarks import workload
from benchmarks.harness import Way
from benchmarks.lora import noise
from benchmarks.wide import interfaces
from benchmarks.wide.interfaces import INTERFACES, Case, Cells
from jlogp import lora
from jlogp.lora import linen

SCALE = 2.0
CHOICES = ("single", "sequence", "token")


@dataclasses.dataclass(frozen=True)
class Shape:
    sequences: int
    length: int
    width: int
    outputs: int  # Or tokens in the vocabulary.
    rank: int
    adapters: int
    dtype: str

    def __str__(self) -> str:
        return "x".join(map(str, dataclasses.astuple(self)))


SHAPES = [  # Nothing was tuned on these.
    Shape(1, 1, 1536, 8960, 8, 6, "bf16"),
    Shape(24, 1, 896, 4864, 32, 12, "f32"),
    Shape(4, 50, 640, 1700, 12, 3, "f16"),
    Shape(6, 300, 768, 2304, 16, 20, "bf16"),
    Shape(64, 256, 192, 520, 4, 8, "f32"),
]


def plain_update(x, a, b, ids, dtype):
    """For a lookup, `x` holds token ids. Each sequence, or each token, gathers its own copy of its adapter."""
    if ids is None:
        low = a[x].astype(dtype) if x.ndim == 2 else x @ a.astype(dtype)
        return SCALE * low @ b.astype(dtype)
    own = "bt"[: ids.ndim]
    if x.ndim == 2:
        low = a[ids.reshape(len(x), -1), x].astype(dtype)
    else:
        low = jnp.einsum(f"btd,{own}dr->btr", x, a[ids].astype(dtype))
    return jnp.einsum(f"btr,{own}rf->btf", SCALE * low, b[ids].astype(dtype))


class PlainLinen(nn.Module):
    base: nn.Module
    shapes: tuple

    @nn.compact
    def __call__(self, x, adapter_ids):
        a, b = (self.param(f"lora_{n}", nn.initializers.zeros, s) for n, s in zip("ab", self.shapes, strict=True))
        y = self.base(x)
        return y + plain_update(x, a, b, adapter_ids, y.dtype)


def plain_nnx(layer, x, adapter_ids):
    y = layer.base(x)
    return y + plain_update(x, layer.lora_a[...], layer.lora_b[...], adapter_ids, y.dtype)


def nnx_layer(name: str, shape: Shape, num_adapters: int | None) -> nnx.Module:
    dtype, sizes = workload.DTYPES[shape.dtype], (shape.width, shape.outputs)
    options = {"param_dtype": dtype, "rngs": nnx.Rngs(0)}
    if name == "LoRAEmbed":
        base = nnx.Embed(*sizes[::-1], embedding_init=lambda _, s, __: noise(0, s, dtype), **options)
    else:
        base = nnx.Linear(
            *sizes, use_bias=False, kernel_init=lambda _, s, __: noise(0, s, dtype, s[0] ** -0.5), **options
        )
    layer = getattr(lora, name)(base, shape.rank, alpha=SCALE * shape.rank, num_adapters=num_adapters)
    for seed, factor in enumerate((layer.lora_a, layer.lora_b), 1):
        factor.set_value(noise(seed, factor.shape, np.float32, 0.5 * factor.shape[-2] ** -0.5))
    return layer


def calls(name: str, shape: Shape, layer: nnx.Module, flavour: str, eager: bool):
    """Ours and the plain way as functions of `(factors, frozen, x, ids)`, and the first two of these."""
    if flavour == "linen":
        lookup, dtype = name == "LoRAEmbed", workload.DTYPES[shape.dtype]
        base = nn.Embed(shape.outputs, shape.width) if lookup else nn.Dense(shape.outputs, use_bias=False, dtype=dtype)
        ours = getattr(linen, name)(base, shape.rank, SCALE * shape.rank, num_adapters=layer.num_adapters)
        plain = PlainLinen(base, (layer.lora_a.shape, layer.lora_b.shape))
        factors = {"lora_a": layer.lora_a[...], "lora_b": layer.lora_b[...]}

        def apply(module, factors, frozen, x, ids):
            return module.apply({"params": factors | {"base": frozen}}, x, adapter_ids=ids)

        return partial(apply, ours), partial(apply, plain), factors, nnx.to_pure_dict(nnx.state(layer.base))
    graphdef, factors, frozen = nnx.split(layer, nnx.LoRAParam, ...)

    def call(fn, factors, frozen, x, ids):
        return fn(layer if eager else nnx.merge(graphdef, factors, frozen), x, adapter_ids=ids)

    return partial(call, type(layer).__call__), partial(call, plain_nnx), factors, frozen


def layer_ways(name: str, shape: Shape, flavour: str, choice: str, interface: str) -> dict[str, Way]:
    layer = nnx_layer(name, shape, None if choice == "single" else shape.adapters)
    ours, plain, factors, frozen = calls(name, shape, layer, flavour, interface == "eager")
    rng, tokens = np.random.default_rng(0), (shape.sequences, shape.length)
    labels = jnp.asarray(rng.integers(shape.outputs, size=tokens))
    ids = jnp.asarray(rng.integers(shape.adapters, size=tokens if choice == "token" else tokens[0]))
    x = labels if name == "LoRAEmbed" else noise(3, (*tokens, shape.width), workload.DTYPES[shape.dtype])

    def result(call, factors, x, frozen, ids, labels):
        y = call(factors, frozen, x, None if choice == "single" else ids)
        if isinstance(y, jlogp.LazyLogits):
            return jlogp.token_logprobs(y, labels)
        if name == "LoRAHead":
            return jnp.take_along_axis(z := y.astype("f"), labels[..., None], -1)[..., 0] - jax.nn.logsumexp(z, -1)
        return y if interface in ("eager", "jit") else jnp.square(y.astype("f"))

    arguments, batched = (factors, x, frozen, ids, labels), (False, True, False, True, True)
    case = Case(partial(result, ours), partial(result, plain), arguments, batched, 1 if name == "LoRAEmbed" else 2)
    return interfaces.ways(case, interface)


def merge_ways(shape: Shape, interface: str) -> dict[str, Way]:
    """Both make a merged copy of a model of one layer."""

    def ours(model):
        lora.merge_lora(model := nnx.clone(model, variables=False))
        return model.layers[0].kernel[...]

    def plain(model):
        layer = (model := nnx.clone(model, variables=False)).layers[0]
        kernel, update = layer.base.kernel[...], jnp.dot(layer.lora_a[...], layer.lora_b[...], precision="highest")
        layer.base.kernel, model.layers[0] = nnx.Param((kernel + SCALE * update).astype(kernel.dtype)), layer.base
        return model.layers[0].kernel[...]

    model = nnx.Sequential(nnx_layer("LoRADense", shape, None))
    return interfaces.ways(Case(ours, plain, [model], [False]), interface)


def cells() -> Cells:
    """Each layer takes each choice of adapter through each interface, with the shapes and flavours in turn."""
    layers = ("LoRADense", "LoRAEmbed", "LoRAHead")
    for (i, name), (j, choice), (k, interface) in itertools.product(*map(enumerate, (layers, CHOICES, INTERFACES))):
        shapes = SHAPES if interface in ("eager", "jit", "grad") else SHAPES[1:]  # The others halve the batch.
        shape, flavour = shapes[(i + 3 * j + k) % len(shapes)], ("nnx", "linen")[(i + j + k) % 2]
        yield (
            f"{name}/{flavour}-{choice}/{interface}/{shape}",
            partial(layer_ways, name, shape, flavour, choice, interface),
        )
    for shape, interface in zip(SHAPES, itertools.cycle(("eager", "jit"))):
        yield f"merge_lora/nnx-single/{interface}/{shape}", partial(merge_ways, shape, interface)
