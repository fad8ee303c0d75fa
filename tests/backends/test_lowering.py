"""Every public function lowers for CUDA and for TPU, with its gradients. This needs no accelerator."""

import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import jlogp
from jlogp import reference, rl

TOKENS, WIDTH, VOCAB = (2, 512), 256, 151_936
HAS_KERNEL = jax.__version_info__ >= (0, 11, 2)
needs_kernel = pytest.mark.skipif(not HAS_KERNEL, reason="the kernel needs jax 0.11.2")


def ids(*shape):
    return jnp.zeros((*TOKENS, *shape), jnp.int32)


CALLS = {
    "token_logprobs": lambda z, **o: jlogp.token_logprobs(z, ids(), **o),
    "token_stats": lambda z, **o: jlogp.token_stats(z, ids(), **o),
    "token_loss": lambda z, **o: jlogp.token_loss(lambda s: -jnp.exp(s.logprobs), z, ids(), **o)[0],
    "support": lambda z, **o: jlogp.token_logprobs(z, ids(), support=ids(8), **o),
    "token_entropy": lambda z, **o: jlogp.token_entropy(z, **o),
    "min_p": lambda z, **o: jlogp.sample_tokens(jax.random.key(0), z, top_p=0.9, min_p=0.1, **o).logprobs,
    "allowed": lambda z, **o: jlogp.token_logprobs(z, ids(), allowed=ids(VOCAB // 32), **o),
    "gather_logprobs": lambda z, **o: jlogp.gather_logprobs(z, ids(8), **o),
    "top_logprobs": lambda z, **o: jlogp.top_logprobs(z, 8, **o)[0],
    "sample_tokens": lambda z, **o: jlogp.sample_tokens(jax.random.key(0), z, **o).logprobs,
    "top_p": lambda z, **o: jlogp.sample_tokens(jax.random.key(0), z, top_k=8, top_p=0.9, **o).logprobs,
    "kl_divergence": lambda z, **o: jlogp.kl_divergence(jax.tree.map(jnp.negative, z), z, **o),
    "js_divergence": lambda z, **o: jlogp.js_divergence(jax.tree.map(jnp.negative, z), z, **o),
}
KERNEL_CALLS = ["token_logprobs", "token_stats", "token_loss", "token_entropy"]


def logits(head, hidden, matrix, **more):
    if head == "array":
        return jnp.broadcast_to(hidden[..., :1], (*TOKENS, VOCAB))
    if head == "head_fn":
        return jlogp.lazy_logits(hidden, head_fn=lambda x: x @ matrix, **more)
    return jlogp.lazy_logits(hidden, **{head: matrix.T if head == "embedding" else matrix}, **more)


def traced(fn, wrt=(0, 1), dtype=jnp.bfloat16, width=WIDTH):
    """`fn(hidden, kernel)`, and its gradients."""
    total = lambda *args: sum(x.sum() for x in jax.tree.leaves(fn(*args)))
    arguments = jax.ShapeDtypeStruct((*TOKENS, width), dtype), jax.ShapeDtypeStruct((width, VOCAB), dtype)
    return jax.jit(jax.value_and_grad(total, wrt) if wrt else total).trace(*arguments)


def lowered(program, platforms=("cuda", "tpu")):
    return [program.lower(lowering_platforms=(platform,)).as_text() for platform in platforms]


def test_every_function_of_logits_is_listed():
    others = {
        "defer",
        "lazy_logits",
        "next_token_labels",
        "reset_position_ids",
        "segment_ids_from_positions",
        "sum_per_segment",
    }
    assert {name for name in jlogp.__all__ if name.islower()} - others <= CALLS.keys()


@pytest.mark.parametrize("head", ["array", "embedding"])
@pytest.mark.parametrize("name", CALLS)
def test_xla(name, head):
    for text in lowered(traced(lambda h, w: CALLS[name](logits(head, h, w), mask=h[..., 0] > 0))):
        assert "mosaic" not in text and "callback" not in text


@pytest.mark.parametrize(("head", "wrt"), [("kernel", (0,)), ("kernel", (0, 1)), ("head_fn", (0, 1))])
def test_xla_with_every_option(head, wrt):
    def logprobs(hidden, matrix):
        lora = jlogp.LoRAWeights(jnp.ones((WIDTH, 8)), jnp.ones((8, VOCAB)))
        z = logits(head, hidden, matrix, bias=jnp.ones(VOCAB), softcap=30.0, lora=lora)
        return jlogp.token_logprobs(z, ids(), temperature=0.7, vocab_size=VOCAB - 3)

    lowered(traced(logprobs, wrt))


def test_the_helpers():
    def helpers(hidden, matrix):
        x, mask, z = hidden[..., 0].astype(jnp.float32), hidden[..., 1] > 0, logits("kernel", hidden, matrix)
        return (
            jlogp.next_token_labels(ids(), mask=mask, segment_ids=ids()),
            jlogp.reset_position_ids(ids()),
            jlogp.sum_per_segment(x, ids(), 4),
            reference.naive_logprobs(z.materialize(), ids()),
            reference.categorical_logprobs(z.materialize(), ids()),
            rl.masked_mean(x, mask),
            rl.approx_kl(x, -x),
            rl.high_entropy_mask(x, mask, 0.2),
            rl.group_advantages(x[0], 4),
            rl.clipped_policy_loss(x, -x, x[:, 0], mask=mask),
            rl.dpo_loss(x, -x, x, x),
        )

    lowered(traced(helpers))


def test_tiles_are_lane_aligned_and_bf16():
    program = traced(lambda h, w: CALLS["token_stats"](logits("kernel", h, w), mask=h[..., 0] > 0), width=384)
    for text in lowered(program):
        matmuls = re.findall(r"dot_general.*: \((.*)", text)
        assert matmuls and not any(int(n) % 128 for types in matmuls for n in re.findall(r"[<x](\d+)(?=x)", types))
        assert all(types.split("->")[0].count("bf16") == 2 for types in matmuls)


@pytest.mark.parametrize("wrt", [(0,), (0, 1)])
def test_value_and_gradient_share_the_matmul_precision(wrt):
    def logprobs(hidden, matrix):
        with jax.default_matmul_precision("highest"):
            return CALLS["token_logprobs"](logits("kernel", hidden, matrix))

    for text in lowered(traced(logprobs, wrt, jnp.float32)):
        assert set(re.findall(r"dot_general.*precision = \[(.*?)\]", text)) == {"HIGHEST, HIGHEST"}


@pytest.mark.parametrize(("dtype", "precision", "is_whole"), [
    ("float32", None, True), ("float32", "highest", False), ("bfloat16", None, False)
])  # fmt: skip
def test_a_support_is_replayed_by_the_samplers_matmul_if_that_rounds(dtype, precision, is_whole):
    with jax.default_matmul_precision(precision):
        program = traced(lambda h, w: CALLS["support"](logits("kernel", h, w)), (), dtype)
    for text in lowered(program):
        assert bool(re.search(rf"dot_general.*-> tensor<\d+x{VOCAB}xf32>", text)) == is_whole


@needs_kernel
def test_another_gpu_is_named_as_the_cause(monkeypatch):
    a100 = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA A100", compute_capability="8.0")
    monkeypatch.setattr(jax, "local_devices", lambda: [a100])
    with pytest.raises(ValueError, match=r"needs a Hopper GPU.*this NVIDIA A100 has 8\.0"):
        traced(lambda h, w: CALLS["token_logprobs"](logits("kernel", h, w), implementation="mosaic_gpu"), (), width=64)


@needs_kernel
@pytest.mark.parametrize(
    ("name", "head", "wrt"),
    [("token_logprobs", "kernel", (0,)), ("token_stats", "embedding", (0, 1)), ("token_loss", "kernel", (0, 1))],
)
def test_the_kernel(name, head, wrt):
    def score(hidden, matrix):
        z = logits(head, hidden, matrix, bias=jnp.ones(VOCAB), softcap=30.0)
        return CALLS[name](z, temperature=0.7, vocab_size=VOCAB - 3, implementation="mosaic_gpu")

    assert "mosaic_gpu" in lowered(traced(score, wrt), ["cuda"])[0]


@needs_kernel
def test_the_kernel_under_transforms():
    def score(hidden, matrix):
        def one(hidden):
            z = jlogp.lazy_logits(hidden, kernel=matrix)
            return jlogp.token_logprobs(z, ids()[0], vocab_axis="tp", implementation="mosaic_gpu")

        return jax.checkpoint(jax.vmap(one))(hidden)

    with jax.set_mesh(jax.make_mesh((2,), ("tp",), axis_types=(jax.sharding.AxisType.Auto,))):
        assert "mosaic_gpu" in lowered(traced(score, (0,)), ["cuda"])[0]


@pytest.mark.parametrize("name", sorted(CALLS.keys() - KERNEL_CALLS) if HAS_KERNEL else CALLS)
def test_the_kernel_is_never_quietly_replaced(name):
    cause = "one distribution|one given token|allowed" if HAS_KERNEL else "jax 0.11.2 or later"
    with pytest.raises(ValueError, match=f'implementation="mosaic_gpu" cannot run this call: .*({cause})'):
        traced(lambda h, w: CALLS[name](logits("kernel", h, w), implementation="mosaic_gpu"), ())


@needs_kernel
@pytest.mark.parametrize(
    ("head", "more", "shapes", "cause"),
    [
        ("array", {}, {}, "not an array"),
        ("kernel", {"lora": True}, {}, "no LoRA"),
        ("kernel", {}, {"dtype": jnp.float16}, "must be bfloat16, but are float16"),
        ("kernel", {}, {"width": 100}, "multiple of 64, but is 100"),
    ],
)
def test_the_kernel_names_what_it_cannot_take(head, more, shapes, cause):
    def score(hidden, matrix):
        lora = {"lora": jlogp.LoRAWeights(matrix[:, :2], matrix[:2])} if more else {}
        return CALLS["token_logprobs"](logits(head, hidden, matrix, **lora), implementation="mosaic_gpu")

    with pytest.raises(ValueError, match=cause):
        traced(score, (), **shapes)


@needs_kernel
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_kernel_is_refused_off_a_gpu(platform):
    program = traced(lambda h, w: CALLS["token_logprobs"](logits("kernel", h, w), implementation="mosaic_gpu"), ())
    with pytest.raises(ValueError, match=f"needs a Hopper GPU, but the program is lowered for {platform}"):
        lowered(program, [platform])


def test_pallas_is_imported_only_when_the_kernel_is_named():
    script = (
        "import sys, jlogp; jlogp.token_logprobs([[0., 1.]], [0]); sys.exit('jax.experimental.pallas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
