"""A program as a tree.

Every node stands for a function from the named inputs to a scalar and some logs. The logs are further scalars, which
are compared too, but which a derivative treats as auxiliary results.
"""

import dataclasses
from dataclasses import dataclass

from tests.programs.functions import FUNCTIONS, HEADS
from tests.programs.inputs import other_model

REVERSE_MODES = ("grad", "value_and_grad", "vjp", "jacrev", "linear_transpose")
FORWARD_MODES = ("jvp", "linearize", "jacfwd")


@dataclass(frozen=True)
class Head:
    kind: str = "array"
    bias: bool = False
    softcap: bool = False
    lora: str | None = None  # This is "one" or "stack".

    @property
    def inputs(self):
        names = {*HEADS[self.kind].inputs, *["bias"] * self.bias}
        if self.lora:
            names |= {"lora_a", "lora_b", "lora_scale", *["adapter_ids"] * (self.lora == "stack")}
        return names


@dataclass(frozen=True)
class Task:
    """A public function with its heads and options: what a user would wrap in a function of their own."""

    function: str
    heads: tuple[Head, ...]
    unused: tuple[str, ...] = ()
    temperature: str | None = None
    masked: bool = False
    vocabulary: str | None = None
    tiles: tuple[int, int] | None = None

    @property
    def inputs(self):
        names = {*FUNCTIONS[self.function].inputs, *self.heads[0].inputs, *["mask"] * self.masked}
        names |= {other_model(name) for head in self.heads[1:] for name in head.inputs}
        return names | ({"temperature"} if self.temperature not in (None, "python") else set())


class Node:
    @property
    def children(self):
        return {name: value for name, value in vars(self).items() if isinstance(value, Node)}

    @property
    def inputs(self):
        return set().union(*(child.inputs for child in self.children.values()))

    def walk(self, ancestors=()):
        """Yield every node with its ancestors, the outermost first."""
        yield self, ancestors
        for child in self.children.values():
            yield from child.walk((*ancestors, self))


@dataclass(frozen=True)
class Call(Node):
    task: Task
    stopped: tuple[str, ...] = ()  # These inputs pass through `stop_gradient`.
    constants: tuple[str, ...] = ()  # These are replaced by NumPy arrays.
    swapped: bool = False  # The two models change places.
    shared: str | None = None  # The task is wrapped in one "jit" or "remat" for all calls in the process.

    def source(self, name):
        """The program's name for one of the task's inputs."""
        return other_model(name) if self.swapped else name

    @property
    def inputs(self):
        return {self.source(name) for name in self.task.inputs} - set(self.constants)


@dataclass(frozen=True)
class Sum(Node):
    first: Node
    second: Node


@dataclass(frozen=True)
class Cond(Node):
    """The input named "flag" chooses the branch."""

    first: Node
    second: Node
    negated: bool = False

    @property
    def inputs(self):
        return super().inputs | {"flag"}


@dataclass(frozen=True)
class Logged(Node):
    """The body's result goes to the logs, and the result is 0."""

    body: Node


@dataclass(frozen=True)
class Jit(Node):
    body: Node


@dataclass(frozen=True)
class Remat(Node):
    body: Node
    policy: str = "nothing_saveable"


@dataclass(frozen=True)
class Derivative(Node):
    """The body's derivative along the fixed directions of the inputs in `wrt`."""

    mode: str
    wrt: tuple[str, ...]
    body: Node


@dataclass(frozen=True)
class Vmap(Node):
    """A weighted sum over three examples, which differ in the mapped inputs."""

    mapped: tuple[str, ...]
    body: Node
    axis: int = 0


@dataclass(frozen=True)
class Scan(Node):
    """A weighted sum over two steps, which differ in the mapped inputs."""

    mapped: tuple[str, ...]
    body: Node


@dataclass(frozen=True)
class PerDevice(Node):
    """A "pmap", a "shard_map" or an "unchecked_shard_map".

    If any inputs are mapped, it is data-parallel: a sum over two examples, one on each device of the axis "data".
    With `splits_vocab`, the axis "model" splits the vocabulary in two.
    """

    kind: str
    body: Node
    mapped: tuple[str, ...] = ()
    splits_vocab: bool = False


@dataclass(frozen=True)
class Program:
    """Steps that run one after another, on one device or on a global mesh."""

    steps: tuple[Node, ...]
    mesh: str | None = None  # This is "explicit", "auto" or "auto_with_vocab_axis".

    def walk(self):
        for step in self.steps:
            yield from step.walk()

    def __str__(self):
        return _source(self)


def _source(x, indent=0):
    """Python that builds `x`, without the arguments that have their default values."""
    if dataclasses.is_dataclass(x):
        opening = f"{type(x).__name__}("
        fields = [field.name for field in dataclasses.fields(x) if getattr(x, field.name) != field.default]
        fields.sort(key=lambda name: isinstance(getattr(x, name), Node))
        parts = [f"{name}={_source(getattr(x, name), indent + 2)}" for name in fields]
    elif isinstance(x, tuple):
        opening, parts = "(", [_source(item, indent + 2) for item in x]
    else:
        return repr(x)
    line = opening + ", ".join(parts) + (",)" if opening == "(" and len(parts) == 1 else ")")
    if "\n" not in line and indent + len(line) <= 110:
        return line
    return opening + "".join(f"\n{' ' * (indent + 2)}{part}," for part in parts) + f"\n{' ' * indent})"
