"""An implementation on the device against float64 NumPy, on awkward shapes and the rows that break such kernels."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jlogp

VALUE_LIMIT, CONFIDENT_LIMIT, GRADIENT_LIMIT = 1e-4, 1e-3, 2**-6


@dataclasses.dataclass(frozen=True)
class Case:
    head: str  # kernel, embedding, defer or array
    shape: tuple[int, int, int]
    route: str  # frozen, trained, kept, entropy, loss or entropy loss
    softcap: float | None = None
    temperature: float = 1.0
    padding: int = 0
    small_tiles: bool = False  # So that it takes several blocks of rows and several windows of columns.
    f32: bool = False

    def __str__(self) -> str:
        options = [name for name in ("softcap", "padding", "small_tiles", "f32") if getattr(self, name)]
        return ", ".join([self.route, self.head, " x ".join(map(str, self.shape)), *options])


# Counts that fill no tile, depths below and above the kernel's stages, and more tiles than multiprocessors.
CASES = [
    Case("embedding", (1100, 832, 50_257), "frozen", temperature=0.7, padding=9),
    Case("kernel", (300, 64, 20_032), "entropy", softcap=30.0),
    Case("kernel", (513, 192, 1001), "loss", temperature=0.7),
    Case("embedding", (700, 256, 20_032), "kept", softcap=30.0, padding=70),
    Case("defer", (700, 320, 8_256), "loss", padding=3),
    Case("embedding", (1100, 128, 20_032), "trained", temperature=0.7, small_tiles=True),
    Case("kernel", (1100, 128, 20_032), "loss", small_tiles=True),
    Case("defer", (600, 128, 9_001), "entropy loss", softcap=30.0, small_tiles=True),
    Case("kernel", (300, 100, 9_001), "trained", small_tiles=True, f32=True),
    Case("array", (67, 64, 50_257), "entropy", temperature=0.7, padding=9),
]
TINY_CASES = [Case("embedding", (9, 64, 70), "entropy", softcap=30.0, temperature=0.7, padding=3)]


def run(case: Case, implementation: Any, same_bits: bool = True) -> Iterator[dict]:
    """A row for each bias. They share one compiled program."""
    params, labels, mask = _inputs(case)
    columns = np.arange(case.shape[2])
    biases = {"plain": 0 * columns, "confident": 40 * (columns == 5)}
    if case.softcap is None:
        biases["far and banned"] = np.where(columns < 300, -np.inf, -90)
    stats = functools.partial(_ours, case, implementation)
    wrt = {"frozen": ["hidden"]}.get(case.route, ["logits"] if case.head == "array" else ["hidden", "matrix"])
    with_grad = jax.jit(jax.grad(lambda some, rest, *args: stats(some | rest, *args), has_aux=True))
    without_grad = jax.jit(lambda *args: stats(*args)[1])
    for name, bias in biases.items():
        ids = {"plain": labels, "confident": np.full_like(labels, 5)}.get(name, np.maximum(labels, 300))
        inputs = _with_bias(case, params, bias)
        poisoned = _poison(case, inputs, mask)
        grads, actual = with_grad(
            {k: poisoned[k] for k in wrt}, {k: poisoned[k] for k in poisoned.keys() - wrt}, ids, mask
        )
        row = _compare(actual, grads, *_reference(case, inputs, ids, mask))
        if same_bits and not np.array_equal(actual.logprobs, without_grad(inputs, ids, mask | True).logprobs * mask):
            row.setdefault("failure", "the bits depend on the mask or on the gradient")
        yield {"name": f"{case}, {name}"} | row


def _inputs(case: Case) -> tuple[dict, np.ndarray, np.ndarray]:
    (tokens, width, size), rng = case.shape, np.random.default_rng(0)
    hidden = rng.standard_normal((tokens, width), np.float32)
    matrix = rng.standard_normal((width, size), np.float32) * 2 * width**-0.5
    dtype = jnp.float32 if case.f32 else jnp.bfloat16
    params = {"hidden": hidden.astype(dtype), "matrix": matrix.astype(dtype)}
    return params, rng.integers(size - case.padding, size=tokens, dtype=np.int32), rng.random(tokens) < 0.6


def _with_bias(case: Case, params: dict, bias: np.ndarray) -> dict:
    if case.head != "array":
        return params | {"bias": np.float32(bias)}
    return {"logits": (np.float32(params["hidden"]) @ np.float32(params["matrix"]) + bias).astype(jnp.bfloat16)}


def _poison(case: Case, params: dict, mask: np.ndarray) -> dict:
    """NaN in the ignored rows and the padding columns."""
    params = {name: x.copy() for name, x in params.items()}
    params["logits" if case.head == "array" else "hidden"][~mask] = np.nan
    for name in params.keys() - {"hidden"}:
        params[name][..., case.shape[2] - case.padding :] = np.nan
    return params


def _ours(case: Case, implementation: Any, params: dict, labels: jax.Array, mask: jax.Array) -> tuple:
    def model(hidden: jax.Array) -> jax.Array:
        z = jnp.dot(hidden, params["matrix"], preferred_element_type=jnp.float32) + params["bias"]
        return z if case.softcap is None else case.softcap * jnp.tanh(z / case.softcap)

    def loss(stats: jlogp.TokenStats, weights: jax.Array) -> jax.Array:
        return weights * (stats.logprobs + stats.entropy if "entropy" in case.route else stats.logprobs)

    logits = jlogp.defer(model)(params["hidden"]) if case.head == "defer" else params.get("logits")
    if logits is None:
        head = {case.head: params["matrix"].T if case.head == "embedding" else params["matrix"]}
        logits = jlogp.lazy_logits(params["hidden"], bias=params["bias"], softcap=case.softcap, **head)
    options = {"mask": mask, "temperature": case.temperature, "implementation": implementation}
    options |= {"vocab_size": case.shape[2] - case.padding, "scratch_bytes": 2**31 if case.route == "kept" else None}
    with jax.default_matmul_precision("highest" if case.f32 else None):
        if "loss" in case.route:
            return jlogp.token_loss(loss, logits, labels, _weights(len(labels)), **options)
        stats = jlogp.token_stats(logits, labels, **options)
    return loss(stats, _weights(len(labels))).sum(), stats


def _weights(tokens: int) -> np.ndarray:
    return np.float32(np.arange(tokens) % 4 - 1)


def _reference(case: Case, params: dict, labels: np.ndarray, mask: np.ndarray) -> tuple[jlogp.TokenStats, dict]:
    """The formulas and their derivatives by hand, on the live rows."""
    p, size = {name: np.float64(x) for name, x in params.items()}, case.shape[2] - case.padding
    raw = p["logits"][mask, :size] if case.head == "array" else (p["hidden"][mask] @ p["matrix"] + p["bias"])[:, :size]
    capped = raw if case.softcap is None else case.softcap * np.tanh(raw / case.softcap)
    z, rows = capped / case.temperature, np.arange(len(raw))
    top, label = (rows, z.argmax(axis=1)), (rows, labels[mask])
    shifted = np.maximum(z - z[top][:, None], -1e4)
    others = np.exp(shifted)
    others[top] = 0
    log_total = np.log1p(others.sum(axis=1))
    logp = shifted - log_total[:, None]
    probs = np.exp(logp)
    entropy = -(probs * logp).sum(axis=1)

    dz = -probs
    dz[label] = -np.expm1(logp[label])
    if "entropy" in case.route:
        dz -= probs * (logp + entropy[:, None])
    dz *= _weights(len(mask))[mask, None] / case.temperature
    d_raw = np.zeros((len(mask), case.shape[2]))
    d_raw[mask, :size] = dz if case.softcap is None else dz * (1 - (capped / case.softcap) ** 2)
    grads = {"logits": d_raw}
    if case.head != "array":
        grads = {"hidden": d_raw @ p["matrix"].T, "matrix": None if case.route == "frozen" else p["hidden"].T @ d_raw}
    stats = np.zeros((3, len(mask)))
    stats[:, mask] = logp[label], entropy, z[top] + log_total
    return jlogp.TokenStats(*stats), grads


def _compare(stats: jlogp.TokenStats, grads: dict, wanted: jlogp.TokenStats, wanted_grads: dict) -> dict:
    """Values are relative to at least 1, log-probs also to themselves, and a gradient to its largest element."""
    errors = np.abs(np.float64(stats) - wanted)
    value = float(np.max(errors / np.maximum(np.abs(wanted), 1)))
    confident = float(np.max(errors[0] / np.maximum(np.abs(wanted.logprobs), 1e-30)))
    shares = [np.abs(np.float64(x) - wanted_grads[k]).max() / np.abs(wanted_grads[k]).max() for k, x in grads.items()]
    row = {"value_error": value, "gradient_error": float(np.max(shares))}
    if not (value <= VALUE_LIMIT and confident <= CONFIDENT_LIMIT and row["gradient_error"] <= GRADIENT_LIMIT):
        row["failure"] = f"too far from float64; the log-probs' relative error is {confident:.1e}"
    return row
