"""Compare a program with its right result, and shrink one that fails."""

import dataclasses
import traceback
from typing import NamedTuple

import jax

from tests.programs.draw import is_valid, order
from tests.programs.execute import execute
from tests.programs.meaning import meaning
from tests.programs.syntax import Call, Derivative, Node, Program

# This is a share of the step's largest number, since a sum may cancel but its rounding errors do not.
TOLERANCE = 2e-4


class Outcome(NamedTuple):
    kind: str  # This is "right", "refused" (a second derivative), "wrong" or "crashed".
    details: str = ""

    @property
    def failed(self):
        return self.kind in ("wrong", "crashed")


def outcome(program, stand_in=False):
    """Run the steps in turn, so that a refused one does not hide the others."""
    kind = "right"
    for index, step in enumerate(program.steps):
        alone = Program((step,), program.mesh)
        try:
            (actual,) = execute(alone, stand_in)
        except Exception as error:
            if order(alone) > 1 and isinstance(error, TypeError) and "first derivatives only" in str(error):
                kind = "refused"
                continue
            return Outcome("crashed", f"Step {index} raised:\n" + "".join(traceback.format_exception(error, limit=-4)))
        if differences := _differences(actual, *meaning(alone)):
            return Outcome("wrong", f"Step {index} is wrong:\n" + "\n".join(differences))
    return Outcome(kind)


def _by_name(value, logs):
    leaves = jax.tree.leaves_with_path({"result": value, "logs": logs})
    return {jax.tree_util.keystr(path, simple=True, separator="."): float(x) for path, x in leaves}


def _differences(actual, wanted):
    actual, wanted = _by_name(*actual), _by_name(*wanted)
    assert actual.keys() == wanted.keys()
    bound = TOLERANCE * max(1, *map(abs, wanted.values()))
    return [
        f"  {name} is {actual[name]:.6g}, but should be {wanted[name]:.6g}"
        for name in wanted
        if not abs(actual[name] - wanted[name]) <= bound
    ]


def check(program, stand_in=False):
    """Raise if the program fails, and show the smallest one found that fails in the same way."""
    result = outcome(program, stand_in)
    if result.failed:
        small, small_result = shrink(program, result, stand_in, attempts=30)
        raise AssertionError(f"{small}\n{small_result.details}\n\nIt was shrunk from:\n{program}\n{result.details}")


def shrink(program, result, stand_in=False, attempts=150):
    """Simplify the tree for as long as it keeps failing. Each attempt compiles, so the largest cuts come first."""
    tried = {program}
    while True:
        for candidate in sorted(_simpler(program), key=lambda candidate: len(repr(candidate))):
            candidate = Program(tuple(map(_drop_unread_names, candidate.steps)), candidate.mesh)
            if candidate in tried or not candidate.steps or not is_valid(candidate):
                continue
            if len(tried) > attempts:
                return program, result
            tried.add(candidate)
            if (new := outcome(candidate, stand_in)).kind == result.kind:
                program, result = candidate, new
                break
        else:
            return program, result


def _simpler(x):
    """Yield every copy of `x` with one part left out or set to its default."""
    if isinstance(x, Node):
        yield from x.children.values()
    if isinstance(x, Derivative) and x.mode != "grad":
        yield dataclasses.replace(x, mode="grad")
    if isinstance(x, tuple):
        for index, item in enumerate(x):
            if isinstance(item, str | Node):
                yield x[:index] + x[index + 1 :]
            yield from ((*x[:index], simpler, *x[index + 1 :]) for simpler in _simpler(item))
    elif dataclasses.is_dataclass(x):
        for field in dataclasses.fields(x):
            value = getattr(x, field.name)
            defaults = [] if field.default in (dataclasses.MISSING, value) else [field.default]
            yield from (dataclasses.replace(x, **{field.name: simpler}) for simpler in (*defaults, *_simpler(value)))
    if isinstance(x, Program):
        # A fault may need equal calls, so a task is also simplified in all of its calls at once.
        for task in dict.fromkeys(node.task for node, _ in x.walk() if isinstance(node, Call)):
            for simpler in _simpler(task):
                yield Program(tuple(_replace_task(step, task, simpler) for step in x.steps), x.mesh)


def _replace_task(node, old, new):
    if isinstance(node, Call) and node.task == old:
        return dataclasses.replace(node, task=new)
    return dataclasses.replace(node, **{name: _replace_task(child, old, new) for name, child in node.children.items()})


def _drop_unread_names(node):
    node = dataclasses.replace(node, **{name: _drop_unread_names(child) for name, child in node.children.items()})
    fields = vars(node).keys() & {"wrt", "mapped", "stopped"}
    kept = {field: tuple(name for name in getattr(node, field) if name in node.inputs) for field in fields}
    return dataclasses.replace(node, **kept)
