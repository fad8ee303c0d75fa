"""What is lowered for a TPU: the kernel at real shapes, its refusals, and the gathers of top-k and the filters."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jlogp
from jlogp._api.filters import Filters
from jlogp._backends.tpu import tiling
from jlogp._sweep import groups
from tests.backends.test_lowering import CALLS, logits, traced

V5E, V6E = "TPU v5 lite", "TPU v6 lite"
KERNEL = {"implementation": "mosaic_tpu"}


def for_tpu(fn, *types, chip=V6E, **axes):
    device = AbstractDevice(chip, 1, "tpu")
    mesh = AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(fn).trace(*types).lower(lowering_platforms=("tpu",)).as_text()


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def qwen(hidden, matrix, labels):
    z = jlogp.lazy_logits(hidden, kernel=matrix, bias=matrix[0], softcap=30.0)
    return jlogp.token_stats(z, labels, temperature=0.7, vocab_size=151_665, **KERNEL).entropy.sum()


def gemma(hidden, table, labels, **options):
    z = jlogp.defer(lambda x: jnp.tanh(x @ table.T / 30) * 30)(hidden)
    return jlogp.token_logprobs(z, labels, **KERNEL, **options).sum()


def gpt2(hidden, table, labels):
    return jlogp.token_logprobs(jlogp.lazy_logits(hidden, embedding=table), labels, **KERNEL).sum()


@pytest.mark.parametrize(
    ("chip", "fn", "tokens", "depth", "head"),
    [
        (V5E, qwen, 1025, 896, (896, 151_936)),
        (V6E, jax.value_and_grad(gemma), 8192, 3584, (256_000, 3584)),
        (V5E, jax.value_and_grad(gpt2), 3, 1600, (50_257, 1600)),
    ],
    ids=["qwen", "gemma", "gpt2"],
)
def test_the_kernel_does_every_matmul_and_the_head_is_not_padded(chip, fn, tokens, depth, head):
    text = for_tpu(fn, bf16(tokens, depth), bf16(*head), jax.ShapeDtypeStruct((tokens,), jnp.int32), chip=chip)
    (call,) = re.findall(r"@tpu_custom_call.*", text)
    assert "tensor<{}x{}xbf16>".format(*head) in call
    # What is left for XLA to multiply is the labels' columns, one for each token.
    assert all("batching_dims" in line for line in re.findall(r"stablehlo.dot_general.*", text))


def test_the_kernel_on_a_mesh():
    fn = jax.grad(lambda *args: gemma(*args, vocab_axis="tp"), (0, 1))
    text = for_tpu(fn, bf16(64, 256), bf16(2048, 256), jax.ShapeDtypeStruct((64,), jnp.int32), dp=2, tp=2)
    assert re.search(r"@tpu_custom_call.*tensor<32x256xbf16>.*tensor<1024x256xbf16>", text)


@pytest.mark.parametrize("depth", [64, 896, 2880, 4096, 8192, 16_384])
def test_tiles_fit_the_budget_and_keep_their_width_under_a_gradient(depth):
    forward, frozen = (tiling.choose(2**26, tiling.Footprint(depth, 3, kept), 8192, 2**17) for kept in (False, True))
    assert forward.columns == frozen.columns and not forward.columns % 128
    # The buffers alone, twice each: the head's tile, the hidden states and the float32 Jacobian.
    assert 2 * depth * (2 * forward.columns + 2 * forward.rows) < 2**26
    assert 2 * depth * (2 * frozen.columns + 2 * frozen.rows + 4 * frozen.rows) < 2**26


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("support", "no support"),
        ("gather_logprobs", "one given token"),
        ("top_logprobs", "top-k"),
        ("sample_tokens", "sampling"),
        ("allowed", "allowed="),
        ("kl_divergence", "one distribution"),
    ],
)
def test_other_calls_are_refused(name, cause):
    with pytest.raises(ValueError, match=f'implementation="mosaic_tpu" cannot run this call: .*{cause}'):
        traced(lambda h, w: CALLS[name](logits("kernel", h, w), **KERNEL), ())


HEADS = {
    "not an array": lambda h, w: h @ w,
    "no LoRA": lambda h, w: jlogp.lazy_logits(h, kernel=w, lora=jlogp.LoRAWeights(w[:, :2], w[:2])),
    "but are bfloat16 and float32": lambda h, w: jlogp.lazy_logits(h.astype(jnp.float32), kernel=w),
    "dequantised": lambda h, w: jlogp.lazy_logits(h, kernel=w.astype(jnp.int8), scale=0.1),
    "applies sin": lambda h, w: jlogp.defer(lambda h: jnp.sin(h @ w))(h),
    "in float16": lambda h, w: jlogp.defer(lambda h: (h @ w).astype(jnp.float16))(h),
    "token axes after its matmul": lambda h, w: jlogp.defer(lambda h: h @ w / h[..., :1])(h),
}


@pytest.mark.parametrize("cause", HEADS)
def test_other_heads_are_refused(cause):
    with pytest.raises(ValueError, match=cause):
        traced(lambda h, w: CALLS["token_logprobs"](HEADS[cause](h, w), **KERNEL), ())


def test_another_platform_and_too_little_vmem_are_refused():
    labels = jax.ShapeDtypeStruct((8,), jnp.int32)
    with pytest.raises(ValueError, match="needs a TPU, but the program is lowered for cpu"):
        jax.jit(gpt2).lower(bf16(8, 64), bf16(128, 64), labels)
    with pytest.raises(ValueError, match="hidden size of 16384, even its smallest tile needs more than 8 MiB"):
        for_tpu(gpt2, bf16(8, 16_384), bf16(128, 16_384), labels, chip="TPU v4")


def searches(z):
    rows = lambda x: jnp.full(len(z), x)
    return groups.largest(z, 50), Filters(rows(100), rows(0.9), rows(1e-4)).cutoff(z)


def test_top_k_and_the_filters_gather_whole_registers():
    text = for_tpu(searches, jax.ShapeDtypeStruct((8, 151_936), jnp.float32))
    widths = re.findall(r"stablehlo.gather.*slice_sizes = array<i64:.*?(\d+)>", text)
    assert widths and not any(int(width) % 128 for width in widths)


def test_an_accelerator_s_gathers_give_the_cpu_s_results(monkeypatch):
    rng = np.random.default_rng(0)
    z = np.float32(np.round(rng.normal(size=(6, 4133)) * [[0], [1], [2], [50], [1], [1]]))  # With many ties, and -0.0.
    z[4, 3:], z[5, -1] = -np.inf, 9
    on_cpu = jax.jit(lambda z: searches(z))(z)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(lambda z: searches(z))(z), on_cpu)
    np.testing.assert_array_equal(on_cpu[0], np.argsort(-z, axis=1, kind="stable")[:, :50])
