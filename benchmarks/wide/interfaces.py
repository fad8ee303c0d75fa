"""One comparison, run through each way that users call a function."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from benchmarks import core
from benchmarks.harness import Way

# The last three run on the two halves of the batch, or two devices, and with gradients if the case has any.
INTERFACES = ("eager", "jit", "grad", "vmap", "mesh", "pmap")


@dataclasses.dataclass(frozen=True)
class Case:
    """Ours and the plain way, as functions of `arguments`. Both return one array where there are `gradients`."""

    ours: Callable
    plain: Callable
    arguments: Sequence[Any]  # Pytrees of arrays.
    batched: Sequence[bool]  # Which arguments have the batch as their first axis.
    gradients: int = 0  # How many of the first arguments are differentiated.
    specs: Sequence[Any] | None = None  # On a mesh with one axis, "x". By default it splits the batch.
    check: bool = True  # False if the two may differ, as samples do.


Cells = Iterator[tuple[str, Callable[[], dict[str, Way]]]]


def ways(case: Case, interface: str) -> dict[str, Way]:
    functions, arguments = [case.ours, case.plain], list(case.arguments)
    axes = tuple(0 if batched else None for batched in case.batched)
    if interface in ("vmap", "pmap"):
        arguments = [jax.tree.map(_halves, x) if split else x for x, split in zip(arguments, case.batched, strict=True)]
    if interface == "vmap":
        functions = [jax.vmap(fn, axes) for fn in functions]
    if interface not in ("eager", "jit"):
        functions = [core.differentiated(fn, case.gradients) for fn in functions]
    if interface in ("mesh", "pmap"):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
        specs = (interface == "mesh" and case.specs) or [P("x") if batched else P() for batched in case.batched]
        arguments = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(arguments, specs, strict=True)]
    if interface == "pmap":
        functions = [jax.pmap(fn, "x", in_axes=axes) for fn in functions]
    how = {"jit": interface not in ("eager", "pmap"), "check": case.check}
    return {name: Way(fn, *arguments, **how) for name, fn in zip(("jlogp", "plain"), functions, strict=True)}


def _halves(x: jax.Array) -> jax.Array:
    return x.reshape(2, -1, *x.shape[1:])
