"""The other functions and heads on the device, against plain formulas that the CPU differentiates in float64."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jlogp
from benchmarks.accelerator_checks import GRADIENT_LIMIT, VALUE_LIMIT

SHAPE, TINY_SHAPE = (600, 256, 20_032), (6, 64, 192)


class Check(NamedTuple):
    """`ours(p, mask, **options)` gives the results, and perhaps tokens that it chose. `plain` takes those tokens."""

    ours: Callable
    plain: Callable
    wrt: tuple[str, ...] = ("hidden", "table")


def _lazy(p, **more):
    return jlogp.lazy_logits(p["hidden"], embedding=p["table"], **more)


def _logits(p):
    return p["hidden"] @ p["table"].T


def _at(logits, ids):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), ids.reshape(len(ids), -1), 1).reshape(ids.shape)


def _among(logits, support):
    is_kept = jnp.zeros(logits.shape, bool).at[jnp.arange(len(logits))[:, None], support]
    return jnp.where(is_kept.set(True, mode="drop", wrap_negative_indices=False), logits, -1e30)


def _scores(head):
    return lambda p, **options: (jlogp.token_logprobs(head(p), p["labels"], **options), None)


def _sample(p, **options):
    tokens, logprobs, support = jlogp.sample_tokens(jax.random.key(0), _lazy(p), **options)
    return logprobs, (tokens, support)


def _plain_sample(p, chosen):
    return _at(_logits(p) if chosen[1] is None else _among(_logits(p), chosen[1]), chosen[0])


def _plain_nucleus(p, chosen):
    """Not a number if the support holds less than 0.7, or would hold that much without its last token."""
    probs = jax.lax.stop_gradient(jax.nn.softmax(_logits(p)))
    kept = jnp.where(_among(probs, chosen[1]) >= 0, probs, jnp.nan)
    mass, last = jnp.nansum(kept, 1), jnp.nanmin(kept, 1)
    return _plain_sample(p, chosen) + jnp.where((mass > 0.7 - 1e-5) & (mass - last < 0.7 + 1e-5), 0, jnp.nan)


def _replay(p, **options):
    """The log-ratio of a replay to the sampler, for an f32 head at the device's default precision. It should be 0."""
    noisy = {name: p[name].astype(jnp.float32) * 1.001 for name in ("hidden", "table")}
    logprobs, (tokens, support) = _sample(noisy, top_k=20, **options)
    return jlogp.token_logprobs(_lazy(noisy), tokens, support=support, **options) - logprobs, None


def _teacher(p):
    return p | {"hidden": jax.lax.stop_gradient(jnp.roll(p["hidden"], 1, axis=1))}


def _kl(p_logits, q_logits):
    log_p = jax.nn.log_softmax(p_logits)
    return (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(q_logits))).sum(1)


def _plain_js(p, _):
    logs = [jax.nn.log_softmax(_logits(x)) for x in (_teacher(p), p)]
    return sum(_kl(log, jnp.logaddexp(*logs)) for log in logs) / 2


def _capped(p):
    """A model that rounds its logits to bf16 before a soft-cap."""
    logits = _logits(p)
    if logits.dtype == jnp.float64:
        logits += jax.lax.stop_gradient(logits.astype(jnp.bfloat16).astype(jnp.float64) - logits)
    return 30 * jnp.tanh(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)) / 30)


def _forward_mode(p, **options):
    score = functools.partial(_scores(_lazy), **options)
    return jax.jvp(lambda hidden: score(p | {"hidden": hidden})[0], (p["hidden"],), (p["hidden"],))[1], None


def _plain_forward_mode(p, _):
    return jax.jvp(lambda hidden: _at(_logits(p | {"hidden": hidden}), p["labels"]), (p["hidden"],), (p["hidden"],))[1]


def _mapped(p, mask, **options):
    def one(hidden, labels, mask):
        return jlogp.token_logprobs(_lazy(p | {"hidden": hidden}), labels, mask=mask, **options)

    return jax.vmap(one)(*(x.reshape(3, -1, *x.shape[1:]) for x in (p["hidden"], p["labels"], mask))).ravel(), None


def _plain_scores(logits):
    return lambda p, _: _at(logits(p), p["labels"])


def _quantised(p):
    table = (p["table"] * 64).astype(jnp.int8)
    return jlogp.lazy_logits(p["hidden"], embedding=table, scale=jnp.full(len(table), 1 / 64))


CHECKS = {
    "defer with roundings": Check(_scores(jlogp.defer(_capped)), _plain_scores(_capped)),
    "defer with roundings, frozen": Check(_scores(jlogp.defer(_capped)), _plain_scores(_capped), ("hidden",)),
    "int8 head": Check(_scores(_quantised), _plain_scores(_logits), ("hidden",)),
    "LoRA head": Check(
        _scores(lambda p: _lazy(p, lora=jlogp.LoRAWeights(p["a"], p["b"]))),
        _plain_scores(lambda p: _logits(p) + p["hidden"] @ p["a"] @ p["b"]),
        ("hidden", "a", "b"),
    ),
    "allowed": Check(
        lambda p, **options: _scores(_lazy)(p, allowed=jnp.arange(len(p["table"])) % 3 != 1, **options),
        _plain_scores(lambda p: jnp.where(jnp.arange(len(p["table"])) % 3 != 1, _logits(p), -1e30)),
    ),
    "vmap": Check(_mapped, _plain_scores(_logits)),
    "jvp": Check(_forward_mode, _plain_forward_mode, ()),
    "token_entropy": Check(
        lambda p, **options: (jlogp.token_entropy(_lazy(p), **options), None),
        lambda p, _: np.log(len(p["table"])) - _kl(_logits(p), 0 * _logits(p)),
    ),
    "support": Check(
        lambda p, **options: _scores(_lazy)(p, support=p["ids"], **options),
        _plain_scores(lambda p: _among(_logits(p), p["ids"])),
    ),
    "gather_logprobs": Check(
        lambda p, **options: (jlogp.gather_logprobs(_lazy(p), p["ids"], **options), None),
        lambda p, _: _at(_logits(p), p["ids"]),
    ),
    "top_logprobs": Check(
        lambda p, **options: jlogp.top_logprobs(_lazy(p), 20, **options),
        lambda p, _: _at(_logits(p), jax.lax.top_k(_logits(p), 20)[1]),
    ),
    "kl_divergence": Check(
        lambda p, **options: (jlogp.kl_divergence(_lazy(_teacher(p)), _lazy(p), **options), None),
        lambda p, _: _kl(_logits(_teacher(p)), _logits(p)),
    ),
    "js_divergence": Check(
        lambda p, **options: (jlogp.js_divergence(_lazy(_teacher(p)), _lazy(p), **options), None),
        _plain_js,
        ("hidden",),
    ),
    "sample_tokens": Check(_sample, _plain_sample),
    "sample_tokens, top_k": Check(functools.partial(_sample, top_k=20), _plain_sample, ()),
    "sample_tokens, top_p": Check(functools.partial(_sample, top_p=0.7), _plain_nucleus, ()),
    "support replay, f32 head": Check(_replay, lambda p, _: jnp.zeros(len(p["hidden"])), ()),
}


def run(name: str, shape: tuple[int, int, int], implementation: Any) -> dict:
    check, (params, mask) = CHECKS[name], _inputs(*shape)

    def total(fn: Callable, some: dict, rest: dict) -> tuple:
        values, chosen = fn(some | rest)
        values = jnp.where(mask.reshape(-1, *[1] * (values.ndim - 1)), values, 0)
        return (values.T * (np.arange(len(mask), dtype=np.float32) % 4 - 1)).sum(), (values, chosen)

    def evaluate(fn: Callable, p: dict) -> tuple:
        some, rest = {k: p[k] for k in check.wrt}, {k: p[k] for k in p.keys() - check.wrt}
        return jax.device_get(jax.jit(jax.grad(functools.partial(total, fn), has_aux=True))(some, rest))

    grads, (values, chosen) = evaluate(functools.partial(check.ours, mask=mask, implementation=implementation), params)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = {k: np.float64(x) if x.dtype == jnp.bfloat16 else x for k, x in params.items()}
        wanted_grads, (wanted, _) = evaluate(lambda p: (check.plain(p, chosen), None), wide)
    shares = [np.abs(np.float64(x) - wanted_grads[k]).max() / np.abs(wanted_grads[k]).max() for k, x in grads.items()]
    value, gradient = np.max(np.abs(values - wanted) / np.maximum(np.abs(wanted), 1)), np.max(shares, initial=0)
    row = {"name": name, "value_error": float(value), "gradient_error": float(gradient)}
    # Forward mode uses f32 matmuls, which an accelerator rounds as it does a gradient's.
    is_near = value <= (GRADIENT_LIMIT if name == "jvp" else VALUE_LIMIT) and gradient <= GRADIENT_LIMIT
    return row if is_near else row | {"failure": "too far from float64"}


def _inputs(tokens: int, width: int, size: int) -> tuple[dict, np.ndarray]:
    """On so coarse a grid that f32 sums are exact. A rounding or a tie then falls the same way as in float64."""
    rng = np.random.default_rng(0)

    def grid(step: float, *shape: int) -> np.ndarray:
        return (step * np.round(4 * rng.standard_normal(shape))).astype(jnp.bfloat16)

    a = (np.arange(width)[:, None] == np.arange(8)).astype(jnp.bfloat16)
    params = {"hidden": grid(1 / 2, tokens, width), "table": grid(1 / 64, size, width), "a": a}
    ids = 3 * rng.integers(size // 3, size=(tokens, 8), dtype=np.int32)
    return params | {"b": grid(1 / 64, 8, size), "ids": ids, "labels": ids[:, 0]}, rng.random(tokens) < 0.6
