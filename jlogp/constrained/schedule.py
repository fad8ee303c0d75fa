"""Plan, on the host, how `score_options` reads every prefix of a trie exactly once.

The model runs on a few lanes at once. A lane holds one copy of the model's state, and reads one block of tokens in each
step. Where the trie branches, the lane saves its state in a slot and continues with one child, and idle lanes load that
slot to take the other children. The newest slot is served first, as in a depth-first search, so few are needed.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jlogp.constrained.trie import TokenTrie, padded


class Schedule(NamedTuple):
    """What each lane does in each step. Every field is `[steps, lanes]`, with -1 where there is nothing to do."""

    load: np.ndarray  # The lane loads its state from this slot before the step.
    node: np.ndarray  # The lane reads tokens `start` to `stop` of the path to this node.
    start: np.ndarray
    stop: np.ndarray
    save: np.ndarray  # The lane saves its state in this slot after the step.


@dataclasses.dataclass
class _Fork:
    slot: int
    depth: int
    waiting: list[int]  # No lane has taken these children yet.


def _read_ends(trie: TokenTrie) -> np.ndarray:
    """Returns the depth at which reading stops in each node. Nothing follows an end token, so it is never read."""
    return np.asarray(trie.nodes.depth) - (np.asarray(trie.nodes.num_children) == 0)


def cheapest(trie: TokenTrie, lanes: Iterable[int], widths: Iterable[int], overhead: float) -> tuple[int, int]:
    """Picks the number of lanes and the width with the least estimated work. A call costs `overhead` extra tokens."""
    begins, ends = trie.node_begins(), _read_ends(trie)
    runs = ends[: len(begins)] - begins
    lengths, counts = np.unique(runs, return_counts=True)

    def work(shape: tuple[int, int]) -> float:
        lanes, width = shape
        blocks = -(-lengths // width) @ counts
        longest_path = ends.max() * blocks / max(1, runs.sum())
        # The first factor is Brent's bound on the number of steps, and the second is the cost of one step.
        return (longest_path + (blocks - longest_path) / lanes) * (overhead + lanes * width)

    return min(itertools.product(lanes, widths), key=work)


def plan(trie: TokenTrie, lanes: int, width: int) -> tuple[Schedule, int]:
    """Returns the schedule and the number of slots that it uses. Slot 0 starts with the state after the prompt."""
    _, depths, first_child, num_children = (field.tolist() for field in jax.device_get(trie.nodes))
    ends = _read_ends(trie).tolist()

    def onward(node: int, depth: int) -> list[int]:
        """Returns the nodes that have something to read after `depth` tokens of the path to `node`."""
        if depth < ends[node]:
            return [node]
        children = range(first_child[node], first_child[node] + num_children[node])
        return [child for child in children if ends[child] > depths[node]]

    forks = [_Fork(0, 0, entries)] if (entries := onward(0, 0)) else []
    places: list[tuple[int, int] | None] = [None] * lanes
    free_slots: list[int] = []
    num_slots, steps, fields = 1, [], len(Schedule._fields)
    while forks or any(places):
        step = Schedule(*np.full((fields, lanes), -1, np.int32))
        for lane in range(lanes):
            if places[lane] is None and forks:
                fork = forks[-1]
                step.load[lane], places[lane] = fork.slot, (fork.waiting.pop(), fork.depth)
                if not fork.waiting:
                    free_slots.append(forks.pop().slot)
        for lane, place in enumerate(places):
            if place is None:
                continue
            node, start = step.node[lane], step.start[lane] = place
            step.stop[lane] = stop = min(start + width, ends[node])
            waiting = onward(node, stop)
            places[lane] = (waiting.pop(), stop) if waiting else None
            if waiting:
                step.save[lane] = slot = free_slots.pop() if free_slots else num_slots
                num_slots = max(num_slots, slot + 1)
                forks.append(_Fork(slot, stop, waiting))
        steps.append(step)

    table = np.full((padded(len(steps), least=64), fields, lanes), -1, np.int32)
    table[: len(steps)] = np.reshape(steps, (-1, fields, lanes))
    return Schedule(*table.swapaxes(0, 1)), num_slots
