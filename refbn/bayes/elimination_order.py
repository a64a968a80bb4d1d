"""The order of elimination. It fixes the size of every factor before any is made."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from refbn.errors import InputError, listing

MAX_CELLS = 100_000_000  # in all the products for one row, which is 800 MB


class Plan(NamedTuple):
    order: tuple[str, ...]
    cells: int  # in all its products, for one row
    widest: tuple[str, ...]  # the variables of the largest


def plan_elimination(scopes: Iterable[Iterable[str]], sizes: Mapping[str, int]) -> Plan:
    """An order for the variables in `sizes`, given the variables of each factor.

    The best order is NP-hard to find. This is the cheaper of two greedy ones.
    """
    listed = [set(scope) for scope in scopes]
    best = min((_greedy(listed, sizes, rule) for rule in _RULES), key=lambda plan: plan.cells)
    if best.cells > MAX_CELLS:
        raise InputError(
            f"the network is too wide for exact inference: the best order found needs at least "
            f"{best.cells:,} cells for a row, and the limit is {MAX_CELLS:,}. Its widest factor "
            f"joins {len(best.widest):,} unknown variables: {listing(best.widest, 6)}"
        )
    return best


# What it costs to join two variables of these sizes that shared no factor before.
_RULES: Sequence[Callable[[int, int], int]] = (lambda a, b: 1, lambda a, b: a * b)


def _greedy(
    scopes: Sequence[set[str]], sizes: Mapping[str, int], joining: Callable[[int, int], int]
) -> Plan:
    """Take the variable that is cheapest to eliminate, again and again. It stops past the limit."""
    near = {name: {name} for name in sizes}  # those that share a factor with it, itself included
    for scope in scopes:
        for name in scope:
            near[name] |= scope
    declared = {name: position for position, name in enumerate(sizes)}

    def cells(name: str) -> int:
        return math.prod(sizes[other] for other in near[name])

    def cost(name: str) -> tuple[float, int, int, str]:
        if len(near[name]) > MAX_CELLS.bit_length() or cells(name) > MAX_CELLS:
            return math.inf, len(near[name]), declared[name], name
        pairs = itertools.combinations(near[name], 2)
        fill = sum(joining(sizes[a], sizes[b]) for a, b in pairs if b not in near[a])
        return fill, cells(name), declared[name], name

    costs = {name: cost(name) for name in sizes}
    queue = sorted(costs.values())
    order: list[str] = []
    total, largest, widest = 0, 0, set[str]()
    while costs and total <= MAX_CELLS:
        entry = heapq.heappop(queue)
        if costs.get(name := entry[-1]) != entry:
            continue  # its cost has changed since
        order.append(name)
        total += cells(name)
        if cells(name) > largest:
            largest, widest = cells(name), near[name]
        del costs[name]
        others = near.pop(name) - {name}
        changed = set(others)
        for other in others:
            near[other].remove(name)
            if not others <= near[other]:  # new neighbours, which changes the cost of its own
                near[other] |= others
                changed |= near[other]
        for other in changed:
            if (new := cost(other)) != costs[other]:
                costs[other] = new
                heapq.heappush(queue, new)
    return Plan(tuple(order), total, tuple(sorted(widest, key=declared.__getitem__)))
