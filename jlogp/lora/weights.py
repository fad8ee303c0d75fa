"""A layer's weight: where it is, whether it is quantised, and the wrappers that stand between it and the model."""

import inspect
import types
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

WEIGHT_NAMES = ("kernel", "embedding", "input_embedding", "w")


class Wrapper(nnx.Module):
    """Takes the place of `base` in a model. Attributes that it lacks, such as `in_features`, are read from the base."""

    base: Any
    _hidden: tuple[str, ...] = WEIGHT_NAMES

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "base" not in vars(self):
            raise AttributeError(name)
        if name in self._hidden:
            raise AttributeError(
                f"{type(self).__name__} has no .{name}: using it would skip the adapter. Call the layer (a head as a "
                f"LoRAHead), or read .base.{name} for the weight without its adapter."
            )
        value = getattr(self.base, name)
        # A method of the base runs on this layer, so that where it calls `self` it meets the adapter.
        is_method = inspect.ismethod(value) and value.__self__ is self.base
        return types.MethodType(value.__func__, self) if is_method else value

    @property
    def qwix_path(self) -> tuple[str, ...]:
        """A path that no rule of qwix's matches, because `.*` does not match a line break.

        qwix quantises the products of any module whose path matches a rule. This keeps it away from the adapter's
        products, while the base keeps its own path and is quantised as before.
        """
        return "\n", "\n"

    @qwix_path.setter
    def qwix_path(self, path: tuple) -> None:
        self.base.qwix_path = path


def unwrapped(layer: Any) -> Any:
    return unwrapped(layer.base) if isinstance(layer, Wrapper) else layer


def weight_name(layer: Any) -> str | None:
    """The attribute that holds the weight: a variable, or the container of codes and scales that qwix makes."""
    own = vars(unwrapped(layer))
    return next((name for name in WEIGHT_NAMES if variables_in(own.get(name)) and hasattr(own[name], "shape")), None)


def weight_of(layer: nnx.Module) -> nnx.Variable:
    """The weight's variable. For a quantised weight it is that of the codes, which has its shape and sharding."""
    box = getattr(unwrapped(layer), str(weight_name(layer)))
    return next(variable for variable in variables_in(box) if variable.shape == box.shape)


def is_quantised(layer: nnx.Module) -> bool:
    dtype, arrays = weight_of(layer).dtype, jax.tree.leaves(getattr(unwrapped(layer), str(weight_name(layer))))
    return len(arrays) > 1 or not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2


def with_weight(layer: nnx.Module, weight: nnx.Variable) -> Any:
    """A new layer that shares every other variable of `layer`, so whatever is tied to the old weight keeps it."""
    copy = nnx.clone(layer, variables=False)
    setattr(copy, str(weight_name(layer)), weight)
    return copy


def variables_in(tree: Any) -> list[nnx.Variable]:
    """The variables in an attribute of a module, without those of its submodules."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | nnx.Module))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Variable)]
