import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def numpy_init(key, shape, dtype=jnp.float32):
    """An initialiser that compiles nothing."""
    values = (0.3 * normal(np.asarray(jax.random.key_data(key)), *shape)).astype(dtype)
    return jax.device_put(values, None if jax.sharding.get_abstract_mesh().empty else jax.P())


def linear(inputs, outputs, seed=0, **options):
    return nnx.Linear(inputs, outputs, kernel_init=numpy_init, bias_init=numpy_init, rngs=nnx.Rngs(seed), **options)


def embed(rows, features, seed=0, **options):
    return nnx.Embed(rows, features, embedding_init=numpy_init, rngs=nnx.Rngs(seed), **options)


def trained(model, seed=1):
    """Fills every factor with noise, as if by training: padding for lower ranks stays zero."""
    for number, (_, layer) in enumerate(nnx.iter_modules(model)):
        if "lora_a" in vars(layer):
            ranks = np.asarray(layer.get_settings())[..., 0]
            used = np.arange(layer.lora_a.shape[-1]) < ranks[..., None]
            for which, (factor, axis) in enumerate([(layer.lora_a, -1), (layer.lora_b, ranks.ndim)]):
                noise = np.moveaxis(0.3 * normal([seed, number, which], *factor.shape), axis, ranks.ndim)
                noise = np.moveaxis(noise * np.expand_dims(used, tuple(range(used.ndim, noise.ndim))), ranks.ndim, axis)
                placement = factor.sharding if factor.committed else None
                factor.set_value(jax.device_put(noise.astype(factor.dtype), placement))
    return model


def f64(*arrays):
    return [np.asarray(array[...], np.float64) for array in arrays]


def log_softmax(z):
    z = z - z.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance), actual, expected)


def snapshot(model):
    """The structure and every value, to show that a failed call changed nothing."""
    graphdef, state = nnx.split(model)
    values = [jax.random.key_data(x) if "key" in str(x.dtype) else x for x in jax.tree.leaves(state)]
    return graphdef, jax.tree.structure(state), [np.asarray(x).tobytes() for x in values]


class Holder(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, nnx.data(child))


class GemmaEinsum(nnx.Module):
    def __init__(self, einsum_str, shape):
        self.einsum_str, self.w = einsum_str, nnx.Param(jnp.asarray(normal(0, *shape)))

    def __call__(self, x):
        return jnp.einsum(self.einsum_str, x, self.w[...])


call = jax.jit(lambda model, *args, **kwargs: model(*args, **kwargs))
