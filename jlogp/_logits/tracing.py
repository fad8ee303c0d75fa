"""Run a function as far as its head, and return the head in place of the logits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval

from jlogp._base.closures import call_jitted, close
from jlogp._base.graph import Scope
from jlogp._base.shapes import is_float
from jlogp._logits.cutting import CannotCutError, Cutter
from jlogp._logits.heads import Head


def cut_head(fn: Callable[[], Any]) -> tuple[Head, Callable[[Any], Any], Cutter]:
    """Runs `fn()` without computing its logits, which are the first leaf of its result.

    Returns:
        The head of those logits, a function that rebuilds the result with its argument in their place, and the
        `Cutter`, which knows how the function shards the head.
    """
    outline: list[Any] = []

    def arrays() -> list:
        leaves, tree = jax.tree.flatten(fn())
        if not leaves or not isinstance(leaves[0], jax.Array) or not is_float(leaves[0]) or not leaves[0].ndim:
            kinds = (jax.typeof(x) if isinstance(x, jax.Array) else type(x).__name__ for x in leaves)
            found = next(kinds, "nothing")
            raise TypeError(
                f"the function must return floating-point logits [..., V] as its first leaf, but returns {found}"
            )
        is_traced = [i == 0 or isinstance(x, jax.core.Tracer) for i, x in enumerate(leaves)]
        outline[:] = tree, [None if traced else x for x, traced in zip(leaves, is_traced, strict=True)]
        return [x for x, traced in zip(leaves, is_traced, strict=True) if traced]

    scope = Scope(jax.make_jaxpr(arrays)())
    try:
        cutter = Cutter(scope.outputs[0])
    except CannotCutError as error:
        error.add_note(f"The logits are taken to be the result's first leaf, which has shape {scope.outputs[0].shape}.")
        raise
    # Arrays that the function closed over are used directly, so that an eager call does not copy the head.
    computed = [value for value in cutter.values if value.constant is None]

    def before_head() -> list:
        outputs, found = scope.run([], computed)
        return [*found, *outputs[1:]]

    # Cutting opens any `jit` that contains the head, so in that case the part before the head is jitted again.
    results = iter(_run_without_dead_code(before_head, any(value.scope.is_jitted for value in cutter.products)))
    head = cutter.head([next(results) if value.constant is None else value.constant for value in cutter.values])
    tree, fixed = outline
    others = [next(results) if x is None else x for x in fixed[1:]]
    return head, lambda first: jax.tree.unflatten(tree, [first, *others]), cutter


def _run_without_dead_code(fn: Callable[[], list], is_jitted: bool) -> list:
    traced = jax.make_jaxpr(fn)()
    jaxpr, used, _ = partial_eval.dce_jaxpr_consts(traced.jaxpr, [True] * len(traced.out_avals))
    run = functools.partial(
        jax.core.eval_jaxpr, jaxpr, [x for x, keep in zip(traced.consts, used, strict=True) if keep]
    )
    return call_jitted(close(run)[0]) if is_jitted else run()
