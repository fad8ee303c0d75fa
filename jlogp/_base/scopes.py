"""Name the operations of each public function, so that a profile shows which call they belong to."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])


def scoped(fn: F) -> F:
    """Runs `fn` in a `jax.named_scope` that has its public name, such as `jlogp.rl.dpo_loss`."""
    package = [part for part in fn.__module__.split(".")[:2] if not part.startswith("_")]
    name = ".".join([*package, fn.__qualname__])

    @functools.wraps(fn)
    def in_scope(*args: Any, **kwargs: Any) -> Any:
        # A scope remembers the one that it replaced, so calls from several threads must not share a scope object.
        with jax.named_scope(name):
            return fn(*args, **kwargs)

    return cast(F, in_scope)
