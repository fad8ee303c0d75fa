"""What every public function does first: check its arguments, then enter one jitted function."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jlogp._backends.xla import Xla, plan
from jlogp._base.axes import Axes, as_axes, automatic, mesh_of
from jlogp._base.shapes import Shape, as_array, check_per_token, check_shape, first_offender, integers, to_int32
from jlogp._logits.adapters import Adapter
from jlogp._logits.head_fn import Function, cut_if_possible
from jlogp._logits.heads import Head, fit_columns, innermost, parts
from jlogp._logits.layout import VocabLayout, token_count
from jlogp._logits.lazy import LazyLogits, Logits, as_head
from jlogp._mesh.blocks import map_blocks
from jlogp._mesh.gradients import check_vocab_grad, sharded_alike
from jlogp._mesh.split import manual_axes, run_on_mesh, total_columns
from jlogp._sweep.bans import BITS, Allowed
from jlogp._sweep.batch import Tokens
from jlogp._sweep.spec import Backend, Spec
from jlogp._sweep.sweeper import COLDEST, Sweeper

IMPLEMENTATIONS = ("xla", "mosaic_gpu", "mosaic_tpu")
LEAST_SCRATCH = 2**24
MOST_TOKENS = 2**31 - 2**16  # Rows and columns are indexed in int32.


class Options(TypedDict, total=False):
    """The keyword arguments that every function of logits takes. All are optional.

    Pass them by name, as in `token_logprobs(logits, labels, temperature=0.7)`. In the shapes below, `...` stands for
    the token axes, which are those of the labels.

    Attributes:
        mask: An array `[...]` that is 0 on the tokens to ignore; an axis of size 1 is broadcast. Ignored tokens get
            results and gradients of exactly 0, and the head is not computed for them. The mask is not a weight, and a
            new mask never causes a new compilation.
        temperature: The number that divides the logits, after any soft-cap. It is a scalar, or has one value for each
            sequence or token, and is differentiable. It must be positive, except that `sample_tokens` takes 0 for
            greedy. A value below `2**-100` counts as that. The default is 1.
        vocab_size: The number of real tokens, if the head has padding columns after them. Those get no probability and
            no gradient, whatever they hold. For a head whose shards are each padded, pass a `VocabLayout`. The default
            is the one given to `lazy_logits`, or else all columns.
        allowed: The tokens that are possible, as booleans `[V]` or `[..., V]`. It may instead be packed into int32
            words as grammar engines fill them, with token `i` at bit `i % 32` of word `i // 32`. Other tokens count as
            `-inf`, and so do those past its end. It is indexed by token id, whatever the layout or the mesh.
        vocab_axis: The name of the mesh axis that splits the vocabulary, or a tuple of names. Under `jit` it is needed
            only for Auto axes, where without it each device may gather the whole head. Inside `shard_map` or `pmap`
            it says that the head or the logits are this device's slice of the vocabulary.
        vocab_grad: Which gradient goes through `vocab_axis` under `pmap` or `check_vma=False`, where `grad` raises an
            error without it. Use `"whole"` for a `grad` inside: each device then gets the single-device gradient. Use
            `"jax"` for a `grad` outside, or for a model with collectives of its own over that axis: the gradient is
            then that of the same formula written with `psum`.
        scratch_bytes: The memory that a call may use on each device, beyond its gradients and two f32 copies of the
            hidden states. It is at least 16 MiB. With room for all the logits as well, they are kept for the backward
            pass, and a trained head takes three matmuls in place of four. The default is 128 MiB on a CPU and 1 GiB on
            an accelerator, and keeps nothing; `token_loss` then takes what its three matmuls need.
        implementation: The back end: `"xla"`, `"mosaic_gpu"` for a Hopper GPU, or `"mosaic_tpu"`. One that you name
            either runs or raises an error. The default is `"xla"`, since neither kernel has run on its hardware.

    Examples:
        >>> import jax.numpy as jnp, jlogp
        >>> options = jlogp.Options(mask=jnp.array([1, 0]), vocab_size=4)
        >>> print(jlogp.token_logprobs(jnp.zeros((2, 8)), [3, 3], **options).round(2))
        [-1.39  0.  ]
    """

    mask: ArrayLike | None
    temperature: ArrayLike
    vocab_size: int | VocabLayout | None
    allowed: ArrayLike | None
    vocab_axis: Hashable
    vocab_grad: str | None
    scratch_bytes: int | None
    implementation: str | Backend | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """A call's checked arguments."""

    spec: Spec = dataclasses.field(metadata={"static": True})
    heads: tuple[Head, ...]
    tokens: Tokens

    @property
    def shape(self) -> Shape:
        """The tokens' shape."""
        return self.heads[0].shape[:-1]

    def with_tokens(self, **arrays: Any) -> "Call":
        return Call(self.spec, self.heads, self.tokens._replace(**arrays))

    def with_labels(self, labels: ArrayLike) -> "Call":
        """Tokens with a negative label are then ignored."""
        ids, shape = integers("labels", labels), self.shape
        why = f"the logits have shape {self.heads[0].shape}"
        if shape and ids.shape in [(*shape[:-1], shape[-1] + step) for step in (-1, 1)]:
            why += "; to shift labels and keep their shape, use jlogp.next_token_labels(tokens)"
        check_shape("labels", ids, shape, why)
        self._check_range("labels", ids)
        return self.with_tokens(labels=ids)

    def with_ids(self, name: str, ids: ArrayLike | None) -> "Call":
        """With `[..., K]` token ids."""
        if ids is None:
            return self
        array = integers(name, ids)
        check_shape(name, array, (*self.shape, None), f"K ids for each row of the logits {self.heads[0].shape}")
        self._check_range(name, array)
        return self.with_tokens(ids=array)

    def run(self, compute: Callable[..., Any], *settings: Hashable) -> Any:
        """`compute(sweeper, *settings)` on every device, which gives results with a single token axis."""
        self.check_values()
        return _run(self.spec.replace(compute=compute, settings=settings), self.heads, self.tokens)

    def check_values(self) -> None:
        if (temperature := self.tokens.temperature) is not None:
            self.check_live("temperature", temperature, lambda t: ~((t > 0) & (t < np.inf)), "positive and finite")
        for node in jax.tree.leaves(self.heads, lambda node: isinstance(node, Adapter)):
            if isinstance(node, Adapter) and node.ids is not None:
                is_bad = functools.partial(np.less_equal, node.slots)
                self.check_live("lora.adapter_ids", node.ids, is_bad, f"less than {node.slots}")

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
        if not x.ndim and self.shape:  # A scalar applies to every token, so a mask cannot excuse a bad one.
            bad = first_offender(is_bad, x)
        else:
            bad = first_offender(is_bad_and_live, x, self.tokens.live, self.tokens.labels)
        if bad is not None:
            raise ValueError(f"{name} must be {rule}, but holds {bad}")

    def _check_range(self, name: str, ids: Any) -> None:
        count = self.spec.token_count
        self.check_live(name, ids, lambda x: x >= count, f"less than the vocabulary's size, {count}")


def checked_call(options: Options, **named: Logits | ArrayLike) -> Call:
    """Check the options, and one or two sets of logits that are named as the caller's arguments are."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword argument {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}"
        )
    check_vocab_grad(vocab_grad := options.get("vocab_grad"))
    heads, (first, *others) = tuple(as_head(name, x) for name, x in named.items()), named
    full = heads[0].shape
    shape, axes = full[:-1], as_axes(options.get("vocab_axis")) or _shown_axes(heads, named.values())
    size, columns = _vocab_size(options.get("vocab_size"), named.values()), total_columns(heads, axes)
    for name, other in zip(others, heads[1:], strict=True):
        # Shards of different widths would not hold the same tokens.
        may_differ = size is not None and not isinstance(size, VocabLayout) and not manual_axes(heads, axes)
        why = f"that of {first}; heads that differ only in their padding need vocab_size=, and a whole vocabulary"
        check_shape(name, other, (*shape, None) if may_differ else full, why)
        columns = min(columns, other.columns) if may_differ else columns
    if max(columns, math.prod(shape)) > MOST_TOKENS or not columns:
        raise ValueError(f"{first} has shape {full}, but V must be 1 to {MOST_TOKENS}, and so many tokens at most")
    count = token_count(size, columns)
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    backend = dataclasses.replace(_backend(options.get("implementation")), scratch_bytes=_scratch_bytes(options))
    spec = Spec(backend, size if isinstance(size, VocabLayout) else count, axes, vocab_grad, precision)
    mask, temperature = _mask(options.get("mask"), shape), _temperature(options.get("temperature", 1.0), shape)
    return Call(spec, heads, Tokens(mask, temperature, allowed=_allowed(options.get("allowed"), shape, columns)))


def live_tokens(tokens: Tokens) -> Tokens:
    """With int32 ids and packed `allowed`, and with `live` as booleans that also leave out negative labels."""
    labels, ids = jax.tree.map(to_int32, (tokens.labels, tokens.ids))
    live = jnp.array(True) if tokens.live is None else tokens.live.astype(bool)
    if labels is not None:
        live = labels >= 0 if tokens.live is None else live & (labels >= 0)
    if (allowed := tokens.allowed) is not None:
        allowed = automatic(
            Allowed.packed, mesh_of(allowed), jax.P(*jax.typeof(allowed.words).sharding.spec[:-1]), allowed
        )
    return tokens._replace(live=live, labels=labels, ids=ids, allowed=allowed)


@functools.partial(jax.jit, static_argnums=0)
def _run(spec: Spec, heads: tuple[Head, ...], tokens: Tokens) -> Any:
    mesh = mesh_of((heads, tokens))
    run: Any = Sweeper.run if mesh.empty else run_on_mesh
    if mesh.auto_axes:
        heads, tokens = jax.tree.map(sharded_alike, (heads, tokens))
    tokens = live_tokens(tokens)
    heads = tuple(cut_if_possible(head, tokens.live) for head in heads)
    if any(isinstance(innermost(head), Function) for head in heads):
        return map_blocks(lambda spec, heads, tokens: run(spec, _same_width(spec, heads), tokens), spec, heads, tokens)
    return run(spec, _same_width(spec, heads), tokens)


def _same_width(spec: Spec, heads: tuple[Head, ...]) -> tuple[Head, ...]:
    """Pad or cut every array to the width of the largest one, so that only the smaller ones are copied."""
    columns = heads[0].columns
    if not isinstance(spec.vocab_size, VocabLayout) and not manual_axes(heads, spec.vocab_axes):
        _, columns = max((x.size, x.shape[role.vocab]) for x, role in parts(heads) if role.vocab is not None)
    return tuple(fit_columns(head, columns) for head in heads)


def _shown_axes(heads: tuple[Head, ...], logits: Iterable[Any]) -> Axes:
    """The Auto axes that a deferred model gives to its vocabulary. Explicit ones are read from the arrays' types."""
    shown = next((x.vocab_axes for x in logits if isinstance(x, LazyLogits) and x.vocab_axes), ())
    return shown and tuple(axis for axis in shown if axis in mesh_of(heads).auto_axes)


def _backend(implementation: str | Backend | None) -> Xla:
    """Tests and benchmarks pass a back end itself, with tile sizes of their own."""
    if implementation == "mosaic_gpu":
        from jlogp._backends.hopper.sweeps import Hopper  # It imports Pallas, which is slow.

        return Hopper()
    if implementation in (None, "xla"):
        return Xla(plan.for_platform(jax.default_backend()))
    if implementation == "mosaic_tpu":
        from jlogp._backends.tpu.sweeps import MosaicTpu

        return MosaicTpu(plan.TPU)
    if not isinstance(implementation, Xla):
        raise ValueError(f"implementation must be None or one of {IMPLEMENTATIONS}, but is {implementation!r}")
    return implementation


def _scratch_bytes(options: Options) -> int | None:
    size = options.get("scratch_bytes")
    if size is None:
        return None
    if not isinstance(size, numbers.Real) or not LEAST_SCRATCH <= size < math.inf:
        raise ValueError(f"scratch_bytes must be a Python number of at least {LEAST_SCRATCH} (16 MiB), but is {size!r}")
    return int(size)


def _vocab_size(given: int | VocabLayout | None, logits: Iterable[Any]) -> int | VocabLayout | None:
    own = {x.vocab_size for x in logits if isinstance(x, LazyLogits)} - {None}
    if given is None and len(own) > 1:
        raise ValueError(f"the logits were made with different values of vocab_size: {own}")
    size = next(iter(own), None) if given is None else given
    is_one_sided = given is None and any(getattr(x, "vocab_size", None) is None for x in logits)
    if is_one_sided and isinstance(size, VocabLayout) and size.size == size.columns:
        raise ValueError(
            "only one of the logits has a VocabLayout, and the other may be in its column order or in token order. "
            "Pass vocab_size= if both are in column order, or else materialize both"
        )
    return size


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
    # A float64 below float32's range would become 0 on its way to the device.
    return (
        np.where(array > 0, np.maximum(array, COLDEST), array)
        if type(array) is np.ndarray and array.dtype == float
        else array
    )


def _allowed(allowed: ArrayLike | None, shape: Shape, columns: int) -> Allowed | None:
    if allowed is None:
        return None
    array = as_array(allowed)
    if array.dtype not in (bool, np.int32, np.uint32):
        raise TypeError(f"allowed must be booleans, or bits packed into int32 words, but is {array.dtype}")
    tokens = tuple(1 if have == 1 else want for have, want in zip((*array.shape, *shape), shape, strict=False))
    check_shape(
        "allowed", array, (*tokens, None) if array.ndim > 1 else (None,), f"[V], or one for each token of {shape}"
    )
    if not array.shape[-1] or (array.dtype != bool and array.shape[-1] > columns // BITS + max(columns // 256, 1)):
        raise ValueError(
            f"allowed has {array.shape[-1]} {array.dtype} entries a row for {columns} columns. Integers are read as "
            f"{BITS} packed bits each, so pass a mask of zeros and ones as booleans"
        )
    return Allowed(array, array.ndim > 1)
