"""Random programs, and the rules that say which ones are valid."""

import random
from dataclasses import replace

from tests.programs.functions import FUNCTIONS, HEADS, TEMPERATURES, VOCABULARIES
from tests.programs.inputs import DIRECTIONS
from tests.programs.syntax import (
    FORWARD_MODES,
    REVERSE_MODES,
    Call,
    Cond,
    Derivative,
    Head,
    Jit,
    Logged,
    PerDevice,
    Program,
    Remat,
    Scan,
    Sum,
    Task,
    Vmap,
)

TILES = (None, (4, 8), (2, 3))


def programs(seed, most_calls=3):
    """Yield distinct valid programs without end. A seed gives the same ones on every version of JAX."""
    rng, seen = random.Random(seed), set()
    while True:
        # These are fixed before the draws are filtered, or the programs with the most rules would be the rarest.
        calls = min(rng.choice([1, 2, 2, 2, 3]), most_calls)
        devices = rng.choice([None] * 5 + ["global"] * 2 + ["per_device"] * 3)
        second_order = rng.random() < 0.06
        while True:
            program = _program(rng, calls, devices)
            per_device = any(isinstance(node, PerDevice) for node, _ in program.walk())
            wanted = (order(program) == 2) == second_order and per_device == (devices == "per_device")
            if wanted and is_valid(program) and program not in seen:
                break
        seen.add(program)
        yield program


def order(program):
    """The largest number of derivatives round a call."""
    return max(_count(ancestors, Derivative) for _, ancestors in program.walk())


def _count(nodes, kind):
    return sum(isinstance(node, kind) for node in nodes)


def _subset(rng, names, chance):
    return tuple(name for name in sorted(names) if rng.random() < chance)


def _some(rng, names):
    """A subset with at least one name, if there is one to choose."""
    return _subset(rng, names, rng.choice([0.2, 0.6, 1])) or tuple(rng.sample(sorted(names), min(1, len(names))))


def _head(rng):
    kind = rng.choice([*HEADS, "kernel", "embedding"])
    if not HEADS[kind].has_extras:
        return Head(kind)
    return Head(kind, rng.random() < 0.3, rng.random() < 0.25, rng.choice([None] * 6 + ["one", "stack"]))


def _task(rng):
    name = rng.choice([*FUNCTIONS, "token_logprobs", "token_stats", "kl_divergence"])
    function, head = FUNCTIONS[name], _head(rng)
    heads = (head, rng.choice([head, _head(rng)]))[: function.heads]
    used = ("total",) if "total" in function.results and rng.random() < 0.5 else _some(rng, function.results)
    unused = tuple(result for result in function.results if result not in used)
    task = Task(name, heads, unused, vocabulary=rng.choice([None, None, *VOCABULARIES]))
    if not function.has_options:
        return task
    temperature = rng.choice([None, None, *TEMPERATURES])
    return replace(task, temperature=temperature, masked=rng.random() < 0.4, tiles=rng.choice(TILES))


def _calls(rng, count):
    """Most calls repeat the task of the one before, since equal calls are the ones that share traces and caches."""
    for index in range(count):
        if index == 0 or rng.random() < 0.3:
            task, shared = _task(rng), rng.choice([None, None, None, "jit", "jit", "remat"])
        call = Call(task, swapped=rng.random() < (0.4 if len(task.heads) == 2 else 0.1), shared=shared)
        call = replace(call, constants=_subset(rng, call.inputs, rng.choice([0, 0, 0.4])))
        floats = call.inputs & DIRECTIONS.keys()
        # A frozen head is the commonest pattern, and has code of its own.
        frozen = tuple(sorted(name for name in floats if not name.startswith(("hidden", "logits", "temperature"))))
        yield replace(call, stopped=rng.choice([(), (), frozen, _subset(rng, floats, 0.4)]))


def _derivative(rng, body):
    mode = rng.choice([*REVERSE_MODES, *FORWARD_MODES, "grad", "grad", "value_and_grad", "value_and_grad", "jvp"])
    floats = body.inputs & DIRECTIONS.keys()
    return Derivative(mode, rng.choice([tuple(sorted(floats)), _some(rng, floats)]), body)


def _per_device(rng, body):
    kind = rng.choice(["pmap", "shard_map", "shard_map", "unchecked_shard_map"])
    split = rng.choice(["data", "vocab", "vocab", "both"])
    return PerDevice(kind, body, () if split == "vocab" else _some(rng, body.inputs), split != "data")


def _wrap(rng, node, devices):
    """Put up to three transforms round a node."""
    transforms = [
        Jit,
        lambda body: Remat(body, rng.choice(["nothing_saveable", "nothing_saveable", "dots_saveable"])),
        lambda body: Vmap(_some(rng, body.inputs), body, rng.choice([0, 0, 1])),
        lambda body: Vmap(_some(rng, body.inputs), body),
        lambda body: Scan(_subset(rng, body.inputs, 0.5), body),
        lambda body: _derivative(rng, body),
        *[lambda body: _per_device(rng, body)] * 2 * (devices == "per_device"),
    ]
    for _ in range(rng.choice([0, 0, 0, 0, 1, 1, 1, 2, 3])):
        node = rng.choice(transforms)(node)
    return node


def _tree(rng, calls, devices):
    if len(calls) == 1:
        return _wrap(rng, calls[0], devices)
    cut = rng.randrange(1, len(calls))
    parts = [_tree(rng, calls[:cut], devices), _tree(rng, calls[cut:], devices)]
    if rng.random() < 0.25:
        index = rng.randrange(2)
        parts[index] = Logged(parts[index])
    return _wrap(rng, Cond(*parts, rng.random() < 0.5) if rng.random() < 0.3 else Sum(*parts), devices)


def _step(rng, calls, devices):
    node = _tree(rng, calls, devices)
    if rng.random() < (0.2 if any(isinstance(x, Derivative) for x, _ in node.walk()) else 0.95):
        node = _wrap(rng, _derivative(rng, node), devices)
    return node if isinstance(node, Jit) or rng.random() < 0.1 else Jit(node)


def _program(rng, count, devices):
    groups = []
    for call in _calls(rng, count):
        if not groups or rng.random() < 0.2:
            groups.append([])
        groups[-1].append(call)
    mesh = rng.choice(["explicit", "explicit", "auto", "auto_with_vocab_axis"]) if devices == "global" else None
    return Program(tuple(_step(rng, group, devices) for group in groups), mesh)


def is_valid(program):
    """Whether JAX accepts the program's plain formula, the program has one meaning, and it is small enough."""
    for step in program.steps:
        # Two meshes in one computation would have to use the same devices.
        if _count((node for node, _ in step.walk()), PerDevice) > (0 if program.mesh else 1):
            return False
    maps_flag = any(isinstance(node, Vmap) and "flag" in node.mapped for node, _ in program.walk())
    if maps_flag and program.mesh == "explicit":
        return False  # JAX turns that `cond` into a `select`, whose shardings it then refuses.
    return order(program) <= 2 and all(_is_valid_node(node, ancestors) for node, ancestors in program.walk())


def _is_valid_node(node, ancestors):
    match node:
        case Derivative(wrt=names) | Vmap(mapped=names):
            return bool(names) and set(names) <= node.inputs
        case Scan():
            return set(node.mapped) <= node.inputs
        case PerDevice():
            axes = bool(node.mapped) + node.splits_vocab
            if not set(node.mapped) <= node.inputs or axes == 0 or (node.kind == "pmap" and axes == 2):
                return False
            if node.kind == "shard_map" and "flag" in node.mapped:
                return False  # JAX's own collectives would run in one branch only, and wait for ever.
            # An eager `shard_map` compiles each operation by itself, which is slow, and refuses some transforms.
            return node.kind == "pmap" or _count(ancestors, Jit) > 0 or isinstance(node.body, Jit)
        case Call():
            return _is_valid_task(node.task) and _is_valid_place(node.task, ancestors)
    return True


def _is_valid_task(task):
    function = FUNCTIONS[task.function]
    if any(not HEADS[head.kind].has_extras and head != Head(head.kind) for head in task.heads):
        return False
    return function.has_options or all(HEADS[head.kind].is_lazy for head in task.heads)


def _is_valid_place(task, ancestors):
    if len(ancestors) > 7 or _count(ancestors, Vmap | Scan) > 2:
        return False
    for node in ancestors:
        if isinstance(node, PerDevice) and node.splits_vocab:
            if not FUNCTIONS[task.function].has_options or any(HEADS[head.kind].mixes_columns for head in task.heads):
                return False
            if node.kind != "shard_map" and _count(ancestors, Derivative) > 1:
                return False  # One value of `vocab_grad` cannot serve two derivatives.
    return True
