"""Show the options by name wherever a function of logits declares only `**options`.

Type checkers read the names from `Unpack[Options]`, but two other tools do not. Jedi, which completes code in Jupyter
and many editors, lists the keywords of whichever function `**options` is passed on to. `help()` reads `__signature__`.
"""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any, cast

from jax.typing import ArrayLike

from jlogp._api.call import Options
from jlogp._base.scopes import F
from jlogp._logits.layout import VocabLayout


def with_defaults(
    *,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | VocabLayout | None = None,
    allowed: ArrayLike | None = None,
    vocab_axis: Hashable = None,
    vocab_grad: str | None = None,
    scratch_bytes: int | None = None,
    implementation: Any = None,
    **unknown: Any,
) -> Options:
    """Returns every option, with its default if it was left out. Unknown ones stay, for `checked_call` to refuse."""
    options = dict(locals())
    return cast(Options, options.pop("unknown") | options)


def lists_options(fn: F) -> F:
    """Replaces `**options` by the options themselves in the signature that `help(fn)` shows."""
    parameters = [x for each in (fn, with_defaults) for x in inspect.signature(each).parameters.values()]
    named = [x for x in parameters if x.kind is not x.VAR_KEYWORD]
    fn.__signature__ = inspect.signature(fn).replace(parameters=named)  # type: ignore[attr-defined]
    return fn
