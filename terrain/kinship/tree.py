"""The cheapest tree in a graph whose edges may cost more one way than the other."""

import numpy as np
from numpy.typing import NDArray

from terrain.kinship.sampling import Indices


def cheapest_tree(costs: NDArray[np.float64]) -> Indices:
    """Each node's parent, given `costs[parent, child]`, by Chu, Liu and Edmonds. Node 0 is the root.

    The root must have a finite cost to every node.
    """
    costs, contractions = costs.copy(), []
    while True:
        np.fill_diagonal(costs, np.inf)
        parents = costs.argmin(axis=0)
        parents[0] = 0
        if not (cycle := _cycle(parents.tolist())):
            break
        inside, outside = np.array(cycle), np.delete(np.arange(len(costs)), cycle)
        entering = costs[np.ix_(outside, inside)] - costs[parents[inside], inside]
        leaving = costs[np.ix_(inside, outside)]
        contractions.append(
            (parents, outside, inside[entering.argmin(axis=1)], inside[leaving.argmin(axis=0)])
        )
        costs = np.pad(costs[np.ix_(outside, outside)], (0, 1))
        costs[:-1, -1], costs[-1, :-1] = entering.min(axis=1), leaving.min(axis=0)
    for expanded, outside, entries, exits in reversed(contractions):
        from_cycle = parents[:-1] == len(outside)
        expanded[outside] = np.where(from_cycle, exits, outside[np.where(from_cycle, 0, parents[:-1])])
        expanded[entries[parents[-1]]] = outside[parents[-1]]
        parents = expanded
    return parents


def _cycle(parents: list[int]) -> list[int]:
    rooted = {0}
    for node in range(len(parents)):
        path: dict[int, None] = {}
        while node not in rooted and node not in path:
            path[node], node = None, parents[node]
        if node in path:
            return list(path)[list(path).index(node) :]
        rooted.update(path)
    return []
