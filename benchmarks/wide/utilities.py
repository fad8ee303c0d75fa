"""`jlogp.rl`, the packing helpers, `jlogp.training`, and constrained generation on a toy model."""

import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jlogp
from benchmarks import constrained
from benchmarks.harness import Way
from benchmarks.wide import interfaces
from benchmarks.wide.interfaces import INTERFACES, Case, Cells
from jlogp import rl, training
from jlogp.constrained import TokenTrie, generate, score_options

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
SHAPES = [(1, 1), (2, 8), (4, 250), (2, 8192), (32, 512)]  # Sequences and tokens in each.
SEGMENT_LENGTH = 40  # On average.


def f32(fn: Callable) -> Callable:
    return lambda *xs: fn(*(x.astype("f") if jnp.issubdtype(x.dtype, jnp.floating) else x for x in xs))


def plain_kl(x, y, mask):
    d = y - x
    return (jnp.exp(d) - 1 - d) * mask


def plain_entropy_mask(x, y, mask):
    return mask & (x >= jnp.nanquantile(jnp.where(mask, x, jnp.nan), 0.8))


def plain_advantages(x, y, mask):
    return (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True, ddof=min(1, x.shape[-1] - 1)) + 1e-6)


def plain_policy_loss(x, y, mask):
    ratio, advantages = jnp.exp(x - y), y[:, :1] + 1
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages) * mask


# Ours, the plain way, and whether there is a gradient: each of two arrays of log-probs and a mask.
FORMULAS = {
    "masked_mean": (lambda x, y, mask: rl.masked_mean(x, mask), lambda x, y, mask: (x * mask).sum() / mask.sum(), 1),
    "approx_kl": (lambda x, y, mask: rl.approx_kl(x, y, mask=mask), plain_kl, 1),
    "high_entropy_mask": (lambda x, y, mask: rl.high_entropy_mask(x, mask), plain_entropy_mask, 0),
    "group_advantages": (lambda x, y, mask: rl.group_advantages(x), plain_advantages, 0),
    "clipped_policy_loss": (
        lambda x, y, mask: rl.clipped_policy_loss(x, y, y[:, 0].astype("f") + 1, mask=mask),
        plain_policy_loss,
        1,
    ),
    "dpo_loss": (
        lambda x, y, mask: rl.dpo_loss(x, y, y, x),
        lambda x, y, mask: -jax.nn.log_sigmoid(0.1 * ((x - y) - (y - x))),
        1,
    ),
}


def formula(name: str, shape: tuple[int, int], dtype: str) -> Case:
    ours, plain, gradients = FORMULAS[name]
    rng = np.random.default_rng(0)
    x, y = jnp.asarray(rng.normal(-1, 0.2, (2, *shape)), DTYPES[dtype])
    mask = jnp.asarray((rng.random(shape) < 0.7) | (np.arange(shape[1]) == 0))
    check = name != "high_entropy_mask"  # A quantile keeps every token that ties.
    return Case(ours, f32(plain), (x, y, mask), (True,) * 3, gradients, check=check)


def plain_labels(values, tokens, segments):
    live = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    return jnp.pad(jnp.where(live, tokens[:, 1:], -100), ((0, 0), (0, 1)), constant_values=-100)


def plain_positions(values, tokens, segments):
    index = jnp.arange(segments.shape[1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0)
    return jnp.where(segments > 0, index - jax.lax.cummax(starts, axis=1), 0)


def packing(name: str, shape: tuple[int, int], dtype: str) -> Case:
    rng, count = np.random.default_rng(0), 1 + shape[1] // SEGMENT_LENGTH
    values, tokens = jnp.asarray(rng.normal(size=shape), DTYPES[dtype]), jnp.asarray(rng.integers(1000, size=shape))
    segments = jnp.asarray(np.sort(rng.integers(count + 1, size=shape)))
    ours, plain = {
        "next_token_labels": (lambda x, tokens, ids: jlogp.next_token_labels(tokens, segment_ids=ids), plain_labels),
        "reset_position_ids": (lambda x, tokens, ids: jlogp.reset_position_ids(ids), plain_positions),
        "sum_per_segment": (
            lambda x, tokens, ids: jlogp.sum_per_segment(x, ids, count),
            f32(lambda x, tokens, ids: jax.vmap(partial(jax.ops.segment_sum, num_segments=count))(x, ids - 1)),
        ),
    }[name]
    return Case(ours, plain, (values, tokens, segments), (True,) * 3, int(name == "sum_per_segment"))


def mixed_precision(name: str, shape: tuple[int, int], dtype: str) -> Case:
    def loss(weights, x):
        return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1]).astype("f") ** 2)

    def plain(weights, x):
        scale = 128 if dtype == "f16" else 1
        value, grads = jax.value_and_grad(lambda w: scale * loss([each.astype(x.dtype) for each in w], x))(weights)
        return value / scale, [g / scale for g in grads], jnp.array([jnp.isfinite(g).all() for g in grads]).all()

    rng, step = np.random.default_rng(0), training.mixed_precision(loss, DTYPES[dtype])
    weights = list(jnp.asarray(rng.normal(size=(2, 64, 64)) / 8, "f"))
    x = jnp.asarray(rng.normal(size=(*shape, 64)), DTYPES[dtype])
    return Case(lambda weights, x: step(weights, x)[:3], plain, (weights, x), (False, True))


def r_squared(name: str, shape: tuple[int, int], dtype: str) -> Case:
    def plain(y, fit):
        return float(1 - ((y - fit) ** 2).sum() / ((y - y.mean()) ** 2).sum())

    y, noise = jnp.asarray(np.random.default_rng(0).normal(size=(2, *shape)), DTYPES[dtype])
    return Case(training.r_squared, f32(plain), (y, y + noise / 2), (True, True))


def smooth(name: str, shape: tuple[int, int], dtype: str) -> Case:
    def plain(values):
        return list(itertools.accumulate(map(float, values), lambda average, value: 0.9 * average + 0.1 * value))[-1]

    values = list(np.random.default_rng(0).normal(size=shape).astype(DTYPES[dtype]).ravel())
    return Case(lambda values: list(training.smooth(values, 0.9))[-1], plain, (values,), (True,))


WIDTH, VOCAB, EOS = 256, 8000, 0
# Three fields of three values each, with forced text before and between them.
OPTIONS = [[1, 2, 3, a, 4, 5, 6, 7, b, 8, 9, c, 2] for a, b, c in itertools.product([11, 12, 13], repeat=3)]


def toy_states(weights, state, tokens, valid):
    """`[B, W, D]`. As in a decoder, a block goes through the layers at once."""
    x = weights["table"][tokens]
    for layer in weights["layers"]:
        x = x + jnp.tanh(x @ layer)
    return state[:, None] + jnp.cumsum(jnp.where(valid[..., None], x, 0).astype("f"), axis=1)


def toy_logits(weights, state):
    return jlogp.lazy_logits(jnp.sin(state).astype(weights["table"].dtype), embedding=weights["table"])


def toy_extend(weights, state, tokens, valid):
    states = toy_states(weights, state, tokens, valid)
    return toy_logits(weights, states), states[:, -1]


def toy_step(weights, state, tokens, valid):
    state = toy_states(weights, state, tokens, valid)[:, -1]
    return toy_logits(weights, state), state


def full_logits(weights, state):
    return jnp.dot(toy_logits(weights, state).hidden, weights["table"].T, preferred_element_type="f")


@jax.jit
def masked_loop(weights, state):
    """Sample with a model call and a masked row of logits for every token."""
    trie = jax.tree.map(jnp.asarray, constrained.automaton(constrained.Task(None, None, OPTIONS, EOS)))

    def step(carry, key):
        state, node = carry
        mask = jnp.zeros((len(node), VOCAB), bool).at[jnp.arange(len(node))[:, None], trie.allowed[node]].set(True)
        token = jax.random.categorical(key, jnp.where(mask, full_logits(weights, state), -jnp.inf))
        node = trie.following[node, (trie.allowed[node] == token[:, None]).argmax(axis=1)]
        return (toy_step(weights, state, token[:, None], token[:, None] >= 0)[1], node), token

    return jax.lax.scan(step, (state, jnp.zeros(len(state), int)), jax.random.split(jax.random.key(0), 13))[1].T


@jax.jit
def score_each(weights, state):
    """One batch that holds every option in full."""
    labels, state = jnp.tile(jnp.array([[*row, EOS] for row in OPTIONS]), (len(state), 1)), state.repeat(27, axis=0)
    states = jnp.concatenate([state[:, None], toy_states(weights, state, labels[:, :-1], labels[:, :-1] >= 0)], axis=1)
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(full_logits(weights, states)), labels[..., None], -1)
    return logprobs.sum((1, 2)).reshape(-1, len(OPTIONS))


def decoding(name: str, shape: tuple[int, int], dtype: str) -> Case:
    rng, trie, key = np.random.default_rng(0), TokenTrie.from_sequences(OPTIONS, eos_id=EOS), jax.random.key(0)
    table, *layers = (jnp.asarray(rng.normal(size=(n, WIDTH)) / 16, DTYPES[dtype]) for n in (VOCAB, *[WIDTH] * 4))
    arguments = {"table": table, "layers": layers}, jnp.asarray(rng.normal(size=(shape[0], WIDTH)), "f")

    def model(step, weights, state):
        return jax.tree_util.Partial(step, weights), state, toy_logits(weights, state), trie

    if name == "generate":
        return Case(lambda *x: generate(key, *model(toy_step, *x)).tokens, masked_loop, arguments, (0, 1), check=False)
    return Case(lambda *x: score_options(*model(toy_extend, *x)), score_each, arguments, (False, True))


NO_GRAD = tuple(interface for interface in INTERFACES if interface != "grad")
# How each function's case is made, and the interfaces that apply to it.
FUNCTIONS = {
    **{name: (formula, INTERFACES if gradients else NO_GRAD) for name, (*_, gradients) in FORMULAS.items()},
    "next_token_labels": (packing, NO_GRAD),
    "reset_position_ids": (packing, NO_GRAD),
    "sum_per_segment": (packing, INTERFACES),
    "mixed_precision": (mixed_precision, NO_GRAD),
    "r_squared": (r_squared, ("eager",)),
    "smooth": (smooth, ("eager",)),
    "generate": (decoding, ("eager", "jit", "pmap")),
    "score_options": (decoding, ("eager", "vmap", "mesh")),
}


def ways(make: Callable[..., Case], name: str, shape: tuple[int, int], dtype: str, interface: str) -> dict[str, Way]:
    return interfaces.ways(make(name, shape, dtype), interface)


def cells() -> Cells:
    """Each function takes each of its interfaces once, with the shapes and dtypes in turn."""
    for i, (name, (make, chosen)) in enumerate(FUNCTIONS.items()):
        for j, interface in enumerate(chosen):
            shapes = [(1, 13), (2, 13), (16, 13)] if make is decoding else SHAPES
            shapes = shapes if interface in ("eager", "jit", "grad") and make is not r_squared else shapes[1:]
            shape, dtype = shapes[(i + j) % len(shapes)], list(DTYPES)[(i + j // 2 + j) % len(DTYPES)]
            label = f"{name}/utility/{interface}/{shape[0]}x{shape[1]}x{dtype}"
            yield label, partial(ways, make, name, shape, dtype, interface)
