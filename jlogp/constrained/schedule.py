"""Plan, on the host, a walk in which a few lanes read every prefix of a trie exactly once.

A lane holds one copy of the model's state and reads a token a step. At a choice it saves its state in a slot and goes
on with one child; idle lanes load that slot for the others. The latest slot is served first, which keeps the slots few.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jlogp.constrained.trie import TokenTrie, padded


class Schedule(NamedTuple):
    """Each field is `[steps, lanes]`, and -1 for nothing to do."""

    load: np.ndarray  # the slot that the lane takes its state from before the step
    node: np.ndarray  # the lane reads token number `depth` of the path to `node`
    depth: np.ndarray
    save: np.ndarray  # the slot that gets the lane's state after the step


@dataclasses.dataclass
class _Fork:
    slot: int
    depth: int
    waiting: list[int]  # children that no lane has taken yet


def plan(trie: TokenTrie, lanes: int) -> tuple[Schedule, int]:
    """The schedule, and the number of slots that it uses. At the start, slot 0 holds the state after the prompt."""
    _, ends, first_child, num_children = (field.tolist() for field in jax.device_get(trie.nodes))

    def last_read(node: int) -> int:
        return ends[node] - (1 if num_children[node] else 2)  # nothing follows an end token, so it is never read

    def children(node: int) -> list[int]:
        span = range(first_child[node], first_child[node] + num_children[node])
        return [child for child in span if last_read(child) >= ends[node]]

    entries = children(0) if ends[0] == 0 else [0] * (last_read(0) >= 0)
    forks = [_Fork(0, 0, entries)] if entries else []
    places: list[tuple[int, int] | None] = [None] * lanes
    free_slots: list[int] = []
    num_slots, steps = 1, []
    while forks or any(places):
        step = Schedule(*np.full((4, lanes), -1, np.int32))
        for lane in range(lanes):
            if places[lane] is None and forks:
                fork = forks[-1]
                step.load[lane], places[lane] = fork.slot, (fork.waiting.pop(), fork.depth)
                if not fork.waiting:
                    free_slots.append(forks.pop().slot)
        for lane, place in enumerate(places):
            if place is None:
                continue
            node, depth = step.node[lane], step.depth[lane] = place
            waiting = [node] if depth < last_read(node) else children(node)
            places[lane] = (waiting.pop(), depth + 1) if waiting else None
            if waiting:
                step.save[lane] = slot = free_slots.pop() if free_slots else num_slots
                num_slots = max(num_slots, slot + 1)
                forks.append(_Fork(slot, depth + 1, waiting))
        steps.append(step)

    table = np.full((padded(len(steps), least=64), 4, lanes), -1, np.int32)
    table[: len(steps)] = np.reshape(steps, (-1, 4, lanes))
    return Schedule(*table.swapaxes(0, 1)), num_slots
