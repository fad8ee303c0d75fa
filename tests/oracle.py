"""Random problems, and their answers from plain autodiff on the full logits in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jlogp
from tests.tiles import tiny


@dataclasses.dataclass(frozen=True)
class Problem:
    head: str = "kernel"  # array, kernel, embedding or head_fn
    tokens: tuple = (2, 7)
    width: int = 8
    columns: int = 37
    dtype: str = "float32"
    bias: bool = False
    softcap: float | None = None
    temperature: int | None = None  # its rank
    masked: bool = False  # then ignored rows hold NaN
    vocab_size: int | jlogp.VocabLayout | None = None  # then padding columns hold NaN
    lora: int | None = None  # 0 for one adapter, else the size of a stack
    seed: int = 0
    implementation: object = None

    def rng(self, stream):
        return np.random.default_rng([self.seed, stream])

    @property
    def real(self):
        """The column of each token."""
        if isinstance(self.vocab_size, jlogp.VocabLayout):
            return self.vocab_size.sharded_to_full[: self.vocab_size.size]
        return np.arange(self.vocab_size or self.columns)

    @property
    def mask(self):
        return self.rng(1).random(self.tokens) < 0.6 if self.masked else np.ones(self.tokens, bool)

    @property
    def labels(self):
        return self.rng(2).integers(len(self.real), size=self.tokens).astype(np.int32)

    @property
    def adapter_ids(self):
        return self.rng(3).integers(-1, self.lora, size=self.tokens[:1]) if self.lora else None

    def ids(self, count):
        """With repeats, unused places, and the label first."""
        ids = self.rng(4).integers(-1, len(self.real), size=(*self.tokens, count)).astype(np.int32)
        ids[..., 0], ids[..., -1] = self.labels, ids[..., 1]
        return ids

    def params(self, poisoned=True):
        rng, d, v = self.rng(0), self.width, self.columns
        params = {"hidden": rng.normal(size=(*self.tokens, d)), "matrix": rng.normal(size=(d, v)) * 2 / d**0.5}
        if self.head == "array":
            params = {"logits": 2 * rng.normal(size=(*self.tokens, v))}
        elif self.bias:
            params["bias"] = rng.normal(size=v)
        if self.lora is not None and self.head != "array":
            stack = (self.lora,) if self.lora else ()
            params |= {"a": rng.normal(size=(*stack, d, 2)) / 2, "b": rng.normal(size=(*stack, 2, v)) / 2}
            params["scale"] = rng.uniform(0.5, 1, stack)
        if poisoned:
            params["logits" if self.head == "array" else "hidden"][~self.mask] = np.nan
            for name in {"logits", "bias", "b", "matrix" * (self.head != "head_fn")} & params.keys():
                params[name][..., np.setdiff1d(np.arange(v), self.real)] = np.nan
        if self.head == "embedding":
            params["matrix"] = params["matrix"].T
        params = {name: np.asarray(x).astype(jnp.dtype(self.dtype)) for name, x in params.items()}
        if self.temperature is not None:
            params["temperature"] = np.asarray(rng.uniform(0.6, 1.6, self.tokens[: self.temperature]), np.float32)
        return params

    def logits(self, params):
        if self.head == "array":
            return params["logits"]
        head = params["matrix"]
        if self.head == "head_fn":
            head = lambda x: jnp.dot(x, params["matrix"], preferred_element_type=jnp.float32)
        lora = jlogp.LoRAWeights(params["a"], params["b"], params["scale"], self.adapter_ids) if "a" in params else None
        return jlogp.lazy_logits(
            params["hidden"], bias=params.get("bias"), softcap=self.softcap, lora=lora, **{self.head: head}
        )

    def options(self, params):
        return {
            "mask": self.mask if self.masked else None,
            "temperature": params.get("temperature", 1.0),
            "vocab_size": self.vocab_size,
            "implementation": self.implementation,
        }

    def tiled(self, *args, **kwargs):
        """The same problem in many small tiles."""
        return dataclasses.replace(self, implementation=tiny(*args, **kwargs))

    def full(self, params, temperature=None):
        """The final logits in token order, by the plain formula."""
        if self.head == "array":
            z = params["logits"]
        else:
            x = params["hidden"]
            z = x @ (params["matrix"].T if self.head == "embedding" else params["matrix"]) + params.get("bias", 0)
            if self.lora == 0:
                z += params["scale"] * x @ params["a"] @ params["b"]
            for i in range(self.lora or 0):
                chosen = self.adapter_ids.reshape(self.tokens[:1] + (1,) * (z.ndim - len(self.tokens[:1]))) == i
                z += chosen * params["scale"][i] * (x @ params["a"][i] @ params["b"][i])
            z = z if self.softcap is None else self.softcap * jnp.tanh(z / self.softcap)
        t = jnp.asarray(params.get("temperature", 1.0) if temperature is None else temperature)
        return z[..., self.real] / t.reshape(t.shape + (1,) * (z.ndim - t.ndim))


def plain_stats(z, labels):
    logp = jax.nn.log_softmax(z)
    entropy = -(jnp.exp(logp) * jnp.where(jnp.isneginf(logp), 0, logp)).sum(-1)
    return jlogp.TokenStats(jnp.take_along_axis(logp, labels[..., None], -1)[..., 0], entropy, jax.nn.logsumexp(z, -1))


def plain_stats_on(support, z, labels):
    kept = (support[..., None] == np.arange(z.shape[-1])).any(-2)
    return plain_stats(jnp.where(kept, z, -jnp.inf), labels)


def value_and_grads(fn, params, wrt=None):
    """`fn(params)`, and the gradient of a fixed random weighting of it in which some weights are 0."""

    def loss(some):
        out = fn(params | some)
        total = 0
        for i, x in enumerate(jax.tree.leaves(out)):
            weights = np.random.default_rng(i).normal(size=x.shape) * (np.random.default_rng(0).random(x.shape) < 0.8)
            total += (x * weights.astype(np.float32)).sum()
        return total, out

    grads, out = jax.grad(loss, has_aux=True)({name: params[name] for name in wrt or params})
    return out, grads


def expected(plain, params, mask, wrt=None):
    """What `value_and_grads` should give, where `plain(params)` knows nothing of the mask."""

    def keep(x):
        return jnp.where(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), x, 0) if x.ndim >= mask.ndim else x

    def masked(params):
        return jax.tree.map(keep, plain(params))

    with jax.enable_x64():
        wide = {name: np.asarray(x, np.float64) for name, x in params.items()}
        run = jax.jit(lambda p: value_and_grads(masked, p, wrt), compiler_options={"xla_backend_optimization_level": 0})
        return jax.tree.map(np.asarray, run(wide))


def assert_matches(actual, wanted, params):
    """Results within 1e-5, and gradients within rounding of their own dtype."""
    (out, grads), (wanted_out, wanted_grads) = actual, wanted
    for x, y in zip(jax.tree.leaves(out), jax.tree.leaves(wanted_out), strict=True):
        assert x.dtype == jnp.float32
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5)
    assert grads.keys() == wanted_grads.keys()
    for name, y in wanted_grads.items():
        assert grads[name].dtype == params[name].dtype, name
        x, tolerance = np.asarray(grads[name], np.float64), max(2 * float(jnp.finfo(params[name].dtype).eps), 2e-5)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max(initial=1e-3), err_msg=name)
        np.testing.assert_array_equal(x[y == 0], 0, err_msg=name)


def check(problem, ours, plain, wrt=None, place=lambda params: params, **options):
    """`ours(logits, **options)` against `plain(final logits)`, in value and gradient."""
    params = problem.params()
    run = jax.jit(lambda p: value_and_grads(lambda p: ours(problem.logits(p), **problem.options(p) | options), p, wrt))
    actual = run(place(params))
    assert_matches(actual, expected(lambda p: plain(problem.full(p)), problem.params(False), problem.mask, wrt), params)
    return actual


def check_stats(problem, field=None, **kwargs):
    """`token_stats`, or one of its fields."""
    labels, pick = problem.labels, (lambda stats: stats) if field is None else (lambda stats: getattr(stats, field))
    ours = lambda logits, **options: pick(jlogp.token_stats(logits, labels, **options))
    return check(problem, ours, lambda z: pick(plain_stats(z, labels)), **kwargs)
