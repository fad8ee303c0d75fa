"""A sweep as a JAX primitive, so that transforms see one operation and never its loops.

Its body is traced only when a program is lowered, for that platform alone. Under `vmap` the mapped axis becomes more
rows, which is why a mapped call costs what a call with leading axes costs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jlogp._base.axes import axes_size
from jlogp._logits.heads import Role, map_parts, parts
from jlogp._sweep.batch import Batch, Inputs
from jlogp._sweep.spec import Kept, Spec


@dataclasses.dataclass(frozen=True)
class Call:
    """The static parameter of a sweep primitive."""

    spec: Spec
    arguments: Any  # The tree structure of `(batch, *others)`.
    results: Any  # The tree structure of the results.
    types: tuple[jax.ShapeDtypeStruct, ...]  # The results' shapes and dtypes.

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self.arguments, leaves)

    @property
    def like(self) -> Any:
        return jax.tree.unflatten(self.results, self.types)


def bind(primitive: Primitive, spec: Spec, like: Any, batch: Batch, *others: Any) -> Any:
    """Apply a sweep primitive, whose results have the structure, shapes and dtypes of `like`."""
    (leaves, arguments), (types, results) = jax.tree.flatten((batch, *others)), jax.tree.flatten(like)
    call = Call(spec, arguments, results, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types))
    return jax.tree.unflatten(results, primitive.bind(*leaves, call=call))


def sweep_primitive(body: Callable[..., Any]) -> Primitive:
    """The primitive for `body(spec, zeros, batch, *others)`, where `zeros` are typed as its results.

    All arguments must vary over the same mesh axes. Unless it is given a JVP rule, it refuses to be differentiated.
    """
    primitive = Primitive(f"jlogp{body.__name__}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(_result_types)
    ad.primitive_jvps[primitive] = _refuse_second_derivative
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    for platform in ("cpu", "cuda", "tpu", None):
        mlir.register_lowering(primitive, functools.partial(_lower, body, platform), platform)
    return primitive


def _run_eagerly(primitive: Primitive, *leaves: Array, call: Call) -> list[Array]:
    with jax.disable_jit(False):
        return _jitted(primitive, call, *leaves)


_jitted = jax.jit(lambda primitive, call, *leaves: primitive.bind(*leaves, call=call), static_argnums=(0, 1))


def _result_types(*avals: Any, call: Call) -> list:
    live = call.unflatten(avals)[0].live
    sharding = live.sharding.update(spec=jax.P())
    return [live.update(shape=x.shape, dtype=x.dtype, sharding=sharding, weak_type=False) for x in call.types]


def _refuse_second_derivative(primals: Any, tangents: Any, *, call: Call) -> Any:
    raise TypeError("jlogp's functions have first derivatives only; jlogp.reference can be differentiated to any order")


def _lower(body: Callable[..., Any], platform: str | None, context: Any, *operands: Any, call: Call) -> Any:
    spec = call.spec.replace(backend=call.spec.backend.on(platform or "another platform"))

    def run(like: Any, *leaves: Array) -> list[Array]:
        batch, *others = call.unflatten(leaves)
        zeros = map_parts(
            lambda x, role: jnp.zeros((batch.rows, *x.shape[1:]) if role.tokens else x.shape, x.dtype), like
        )
        with jax.default_matmul_precision(spec.precision), jax.named_scope(body.__name__.strip("_")):
            return jax.tree.leaves(body(spec, zeros, batch, *others) if batch.rows else zeros)

    # The types have been checked by now. Without them, no loop has to mark its carry as varying over the mesh.
    # That holds as long as a body lets no result depend on `axis_index`, other than through a `psum`.
    plain = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in context.avals_in]
    whole = functools.partial(_over_mapped_axes, run, call) if spec.mapped_axes else functools.partial(run, call.like)
    return mlir.lower_fun(whole, multiple_results=True)(context.replace(avals_in=plain), *operands)


def _over_mapped_axes(run: Callable[..., list[Array]], call: Call, *leaves: Array) -> list[Array]:
    """Split the rows over the mesh axes of a sharded `vmap`, which no `shard_map` inside it could take."""
    arguments, axes = call.unflatten(leaves), call.spec.mapped_axes
    if arguments[0].rows % axes_size(jax.sharding.get_abstract_mesh(), axes):
        return run(call.like, *leaves)
    in_specs, out_specs = (
        [jax.P(axes) if role.tokens else jax.P() for _, role in parts(x)] for x in (arguments, call.like)
    )
    wide = map_parts(lambda x, role: x if role.tokens else x.update(dtype=arguments[0].dtype), call.like)

    def local(*leaves: Array) -> list[Array]:
        results = zip(run(wide, *leaves), parts(call.like), strict=True)
        return [x if role.tokens else lax.psum(x, axes).astype(like.dtype) for x, (like, role) in results]

    return jax.shard_map(local, in_specs=tuple(in_specs), out_specs=out_specs, axis_names=set(axes), check_vma=False)(
        *leaves
    )


def _batch(primitive: Primitive, leaves: Sequence[Array], dims: Sequence[int | None], *, call: Call) -> Any:
    size = next(x.shape[dim] for x, dim in zip(leaves, dims, strict=True) if dim is not None)
    mapped = {
        i: jnp.moveaxis(x, dim, 0) for i, (x, dim) in enumerate(zip(leaves, dims, strict=True)) if dim is not None
    }
    roles = [role for _, role in parts(call.unflatten(leaves))]
    # Every example needs the same head, and a shared array of logits is too large to repeat for each.
    can_fold = all(
        role.tokens if i in mapped else role.vocab is None or not role.tokens for i, role in enumerate(roles)
    )
    can_fold &= not isinstance(call.unflatten(leaves)[-1], Kept)  # Kept tiles hold one example's rows.
    if can_fold and all(role.tokens for _, role in parts(call.like)):
        results = _fold(primitive, call, size, leaves, mapped, roles)
    else:
        results = _each_example(primitive, call, leaves, mapped)
    return results, [0] * len(results)


def _fold(
    primitive: Primitive, call: Call, size: int, leaves: Sequence[Array], mapped: dict[int, Array], roles: list[Role]
) -> list[Array]:
    def fold(i: int, x: Array) -> Array:
        return lax.collapse(mapped[i] if i in mapped else lax.broadcast(x, (size,)), 0, 2) if roles[i].tokens else x

    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size * x.shape[0], *x.shape[1:]), x.dtype), call.like)
    folded = call.unflatten([fold(i, x) for i, x in enumerate(leaves)])
    results = jax.tree.leaves(bind(primitive, call.spec.replace(one_total=False), like, *folded))
    return [x.reshape(size, *own.shape) for x, own in zip(results, call.types, strict=True)]


def _each_example(primitive: Primitive, call: Call, leaves: Sequence[Array], mapped: dict[int, Array]) -> list[Array]:
    batch, *others = call.unflatten(leaves)
    # The last argument may be what is differentiated. Widened out here, its gradient is summed over examples unrounded.
    count = len(jax.tree.leaves(others[-1])) if others and isinstance(others[-1], Inputs) else 0
    shared = {i: x.astype(batch.dtype) if i >= len(leaves) - count else x for i, x in enumerate(leaves)}
    return lax.map(lambda own: primitive.bind(*(shared | own).values(), call=call), mapped)
