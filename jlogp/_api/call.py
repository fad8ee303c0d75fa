"""What every public function does first: check its arguments, then hand one jitted task to the mesh."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypedDict

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jlogp import _mesh as mesh
from jlogp._base.axes import Axes, as_axes
from jlogp._base.shapes import Shape, as_array, check_per_token, check_shape, first_offender, floats, integers
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.lazy import LazyLogits, Logits, check_unbatched
from jlogp._mesh.unchecked import is_unchecked

IMPLEMENTATIONS = ("xla", "mosaic_gpu")
MOST_TOKENS = 2**31 - 2**16  # Rows and columns are indexed in int32.


class Options(TypedDict, total=False):
    """The keyword arguments that every function of logits takes.

    Attributes:
        mask: Of the tokens' rank. Where it is 0, results and gradients are 0 and the head is not computed.
        temperature: Divides the logits. A scalar, one for each sequence or one for each token. Default 1.
        vocab_size: How many columns are tokens, the rest being padding; or a `VocabLayout`.
        vocab_axis: The mesh axis, or tuple of axes, that splits the vocabulary.
        implementation: "xla" or "mosaic_gpu". By default the fastest that has been verified on the hardware.
    """

    mask: ArrayLike | None
    temperature: ArrayLike
    vocab_size: int | VocabLayout | None
    vocab_axis: Hashable
    implementation: str | None


@dataclasses.dataclass(frozen=True)
class Request:
    logits: tuple[Logits, ...]
    mask: Any
    temperature: Any
    vocab_size: int | VocabLayout
    token_count: int
    vocab_axes: Axes
    implementation: str | None
    labels: Any = None

    @property
    def shape(self) -> Shape:
        return self.logits[0].shape[:-1]

    def with_labels(self, labels: ArrayLike) -> "Request":
        """Tokens with a negative label are then ignored."""
        ids = integers("labels", labels)
        why = f"the logits have shape {self.logits[0].shape}"
        if self.shape and ids.shape in [(*self.shape[:-1], self.shape[-1] + step) for step in (-1, 1)]:
            why += "; to shift labels and keep their shape, use jlogp.next_token_labels(tokens)"
        check_shape("labels", ids, self.shape, why)
        self._check_range("labels", ids)
        return dataclasses.replace(self, labels=ids)

    def checked_ids(self, name: str, ids: ArrayLike) -> Array:
        """`[..., K]` token ids."""
        array = integers(name, ids)
        check_shape(name, array, (*self.shape, None), f"K ids for each row of the logits {self.logits[0].shape}")
        self._check_range(name, array)
        return array

    def run(self, fn: Callable[..., Any], inputs: Any = None, *settings: Hashable, shared: Any = None) -> Any:
        """`fn(shard, (labels, inputs), shared, *settings)`. Each input is spread over the tokens from the left."""
        if self.temperature is not None:
            self.check_live("temperature", self.temperature, lambda t: ~((t > 0) & (t < np.inf)), "positive and finite")
        for lora in (part.lora for part in self.logits if isinstance(part, LazyLogits)):
            if lora is not None and lora.adapter_ids is not None:
                count = len(lora.a) if lora.a.ndim == 3 else 1
                self.check_live(
                    "lora.adapter_ids", lora.adapter_ids, functools.partial(np.less_equal, count), f"less than {count}"
                )
        task = mesh.Task(fn, settings, self.vocab_size, self.vocab_axes, self.implementation)
        manual = jax.sharding.get_abstract_mesh().manual_axes if self.vocab_axes else ()
        # There the backward pass depends on where `grad` is taken, so it must not come from `jit`'s cache.
        call = mesh.run if is_unchecked(tuple(axis for axis in self.vocab_axes if axis in manual)) else _run_jitted
        return call(task, self.logits, mesh.Tokens(self.mask, self.temperature, self.labels, inputs), shared)

    def check_live(self, name: str, x: Any, is_bad: Callable[[Any], Any], rule: str) -> None:
        """Raise if a value that a live token uses is known to be bad."""

        def is_bad_and_live(x: np.ndarray, mask: np.ndarray | None, labels: np.ndarray | None) -> np.ndarray:
            bad = is_bad(x)
            for live in (None if mask is None else mask != 0, None if labels is None else labels >= 0):
                if live is not None and bad.any():
                    bad = bad & live.reshape(live.shape + (1,) * (x.ndim - live.ndim))
            return bad

        if x.ndim and not isinstance(x, jax.core.Tracer) and x.ndim < len(self.shape):
            x = x.reshape(x.shape + (1,) * (len(self.shape) - x.ndim))
        shared = not x.ndim and self.shape  # By all tokens, so it is bad whatever the mask.
        bad = first_offender(is_bad, x) if shared else first_offender(is_bad_and_live, x, self.mask, self.labels)
        if bad is not None:
            raise ValueError(f"{name} must be {rule}, but holds {bad}")

    def _check_range(self, name: str, ids: Any) -> None:
        self.check_live(
            name, ids, lambda x: x >= self.token_count, f"less than the vocabulary's size, {self.token_count}"
        )


def request(options: Options, **named: Logits | ArrayLike) -> Request:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword argument {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}"
        )
    logits = tuple(x if isinstance(x, LazyLogits) else floats(name, x) for name, x in named.items())
    for part in logits:
        if isinstance(part, LazyLogits):
            check_unbatched(part)
    first, *others = named
    check_shape(first, logits[0], (..., None), "[..., V]")
    for name, other in zip(others, logits[1:], strict=True):
        check_shape(name, other, logits[0].shape, f"that of {first}")
    if (implementation := options.get("implementation")) not in (None, *IMPLEMENTATIONS):
        raise ValueError(f"implementation must be None or one of {IMPLEMENTATIONS}, but is {implementation!r}")
    shape, axes = logits[0].shape[:-1], as_axes(options.get("vocab_axis"))
    vocab_size, columns = _vocab_size(options.get("vocab_size"), logits), mesh.total_columns(logits, axes)
    if max(columns, np.prod(shape, dtype=float)) > MOST_TOKENS or not columns:
        raise ValueError(
            f"{first} has shape {logits[0].shape}, but V must be 1 to {MOST_TOKENS}, and so many tokens at most"
        )
    count = token_count(vocab_size, columns)
    mask, temperature = _mask(options.get("mask"), shape), _temperature(options.get("temperature", 1.0), shape)
    vocabulary = vocab_size if isinstance(vocab_size, VocabLayout) else count
    return Request(logits, mask, temperature, vocabulary, count, axes, implementation)


def _vocab_size(given: int | VocabLayout | None, logits: tuple[Logits, ...]) -> int | VocabLayout | None:
    own = {x.vocab_size for x in logits if isinstance(x, LazyLogits)} - {None}
    if given is None and len(own) > 1:
        raise ValueError(f"the logits were made with different values of vocab_size: {own}")
    return next(iter(own), None) if given is None else given


def _mask(mask: ArrayLike | None, shape: Shape) -> Any:
    if mask is None:
        return None
    array = as_array(mask)
    expected = tuple(1 if array.shape[i : i + 1] == (1,) else n for i, n in enumerate(shape))
    check_shape("mask", array, expected, f"the tokens have shape {shape}, and a mask is shifted along with the labels")
    return array != 0 if isinstance(array, np.ndarray) else array


def _temperature(temperature: ArrayLike, shape: Shape) -> Any:
    if isinstance(temperature, int | float) and temperature == 1:
        return None
    array = as_array(temperature)
    if array.dtype == object:
        raise TypeError(f"temperature must be a number or an array, but is {temperature!r}")
    check_per_token("temperature", array, shape)
    return array


_run_jitted = jax.jit(mesh.run, static_argnums=0)
