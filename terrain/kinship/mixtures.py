"""Find the merges in a family, and their parents, without being told."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.fingerprint import Fingerprint
from terrain.kinship.fitting import ARITHMETIC
from terrain.kinship.merges import Merge, explain

_MOST_PARENTS, _CHILDREN, _NEAREST = 5, 4, 32
_AVERAGE = -1.0  # the oddness of an average, which is the least
_VALUES = 2**15  # of each model, to find the candidates


def find_merges(models: Sequence[Fingerprint]) -> tuple[dict[str, Merge], set[tuple[str, str]]]:
    """Among models of one shape: the merges by name, and the pairs (merge, model) that cannot be an edge."""
    if len(models) < 3:
        return {}, set()
    step = max(1, len(models[0].flat.values) // _VALUES) | 1
    points = np.stack([model.flat.values[::step] for model in models]).astype(np.float64)
    points /= np.linalg.norm(points[0]) or 1
    points -= points.mean(axis=0)
    gram = points @ points.T
    roundings = np.minimum([model.flat.roundoff for model in models], 2.0**-8) + 1e-5
    options: dict[frozenset[int], list[tuple[float, int, list[int]]]] = {}
    for child in range(len(models)):
        for parents in _candidates(_seen_from(gram, child), roundings, child):
            oddness = _oddness(gram, child, parents)
            options.setdefault(frozenset([child, *parents]), []).append((oddness, child, parents))
    merges: dict[str, Merge] = {}
    barred, ancestors = set(), {number: {number} for number in range(len(models))}
    circular = {}  # averages of their own children, so far
    for oddness, child, parents in sorted(min(each) for each in options.values()):
        name = models[child].name
        if oddness > 1 or name in merges:
            continue
        if any(child in ancestors[parent] for parent in parents):
            if oddness == _AVERAGE:
                circular[name] = [models[parent].name for parent in parents]
            continue
        candidates = [models[parent] for parent in parents]
        if not _may_explain(models[child], candidates):
            continue
        merge = explain(models[child], candidates)
        # A stack is left to `find_stacks`: by these distances, a base passes for one of its partial fine-tunes.
        if (
            merge["method"] not in (None, "stack")
            and merge["nearest"] > 2 * roundings[[child, *parents]].max()
        ):
            merges[name] = merge
            lineage = set().union(*(ancestors[parent] for parent in parents))
            ancestors = {n: own | lineage if child in own else own for n, own in ancestors.items()}
            barred |= {
                (name, models[n].name)
                for n in range(len(models))
                if n in lineage or _is_base(gram, n, parents)
            }
    by_name = {model.name: model for model in models}
    neighbours = circular | {name: list(merge["coefficients"]) for name, merge in merges.items()}
    for name in neighbours:
        if simpler := _from_originals(name, neighbours, by_name):
            merges[name] = simpler
            barred |= {(name, parent) for parent in simpler["coefficients"]}
    return merges, barred


def _may_explain(merged: Fingerprint, candidates: Sequence[Fingerprint]) -> bool:
    """One matrix rules out most groups, as a base's own fine-tunes, at a hundredth of the cost of all."""
    group, starts = [merged, *candidates], merged.flat.starts
    corners = np.stack([model.flat.values[starts[-1] :] for model in group]).astype(np.float64)
    coefficients = np.linalg.lstsq(corners[1:].T, corners[0])[0]
    roundoff = max(model.flat.roundoff for model in group) * max(1, np.linalg.norm(coefficients))
    left = np.linalg.norm(corners[0] - coefficients @ corners[1:])
    return bool(left <= 2 * (roundoff + ARITHMETIC) * np.linalg.norm(corners, axis=1).max())


def _from_originals(
    merged: str, neighbours: Mapping[str, list[str]], models: Mapping[str, Fingerprint]
) -> Merge | None:
    """Merges of the same two models lie on one line, so each passes for a merge of its `neighbours` there."""
    parents = neighbours[merged]
    if not neighbours.keys() & parents:
        return None
    waiting, seen = list(parents), {merged, *parents}
    while waiting:
        new = set(neighbours.get(waiting.pop(), ())) - seen
        waiting += new
        seen |= new
    originals = sorted(seen - neighbours.keys())[:_MOST_PARENTS]
    for count in range(2, len(parents) + 1):
        for group in combinations(originals, count):
            if (simpler := explain(models[merged], [models[name] for name in group]))["explained"]:
                return simpler
    return None


def _seen_from(gram: Floats, origin: int) -> Floats:
    return gram - gram[origin] - gram[origin, :, None] + gram[origin, origin]


def _mix(around: Floats, groups: Sequence[Sequence[int]]) -> tuple[Floats, Floats]:
    """For each group: the coefficients, adding up to 1, that come nearest to the origin, and how near."""
    members = np.array(groups)
    blocks = around[members[:, :, None], members[:, None, :]]
    damped = blocks + 1e-12 * np.eye(members.shape[1])
    solved = np.linalg.solve(damped, np.ones((*members.shape, 1)))[:, :, 0]
    coefficients = solved / solved.sum(axis=1, keepdims=True)
    squares = np.einsum("gi,gij,gj->g", coefficients, blocks, coefficients)
    return coefficients, np.sqrt(np.abs(squares))


def _candidates(around: Floats, roundings: Floats, child: int) -> Iterator[list[int]]:
    """A merge's nearest models may be its own children, so the search is tried without the nearest few too."""
    distances = np.sqrt(np.abs(np.diag(around)))
    is_copy = distances <= 2 * np.maximum(roundings, roundings[child])
    others = [n for n in np.argsort(distances).tolist() if not is_copy[n]]
    rounding = float(max(roundings[child], roundings[others].min(initial=1)))
    for skipped in range(min(_CHILDREN, len(others) - 1)):
        parents, residual = _parents(around, others[skipped : skipped + _NEAREST], rounding)
        # Coefficients that vary by layer leave a residual here, which the fit of each tensor then removes.
        if len(parents) > 1 and residual < (2 * rounding if skipped else 0.8 * distances[others[0]]):
            yield parents
        if residual <= rounding:
            return


def _parents(around: Floats, others: list[int], rounding: float) -> tuple[list[int], float]:
    """From the nearest on, add the model that helps most, while one does. Then drop those that are idle."""
    chosen, residual = others[:1], np.sqrt(abs(around[others[0], others[0]]))
    while len(chosen) < min(_MOST_PARENTS, len(others)) and residual > rounding:
        groups = [[*chosen, other] for other in others if other not in chosen]
        left = _mix(around, groups)[1]
        if left.min() > 0.9 * residual:
            break
        chosen, residual = groups[left.argmin()], left.min()
    while len(chosen) > 2:
        groups = [list(group) for group in combinations(chosen, len(chosen) - 1)]
        left = _mix(around, groups)[1]
        if left.min() > 1.1 * max(residual, rounding / 2):
            break
        chosen = groups[left.argmin()]
    return sorted(chosen), float(residual)


def _oddness(gram: Floats, child: int, parents: list[int]) -> float:
    """Each of the models in one equation is a sum of the others. The merge is the least odd of these readings.

    It is an average, or else a base plus changes that are at about right angles, as those of two trainings are.
    """
    coefficients = _mix(_seen_from(gram, child), [parents])[0][0]
    if coefficients.min() > 0:
        return _AVERAGE
    base, tuned = (
        parents[coefficients.argmin()],
        [p for p, c in zip(parents, coefficients, strict=True) if c > 0],
    )
    if len(tuned) < max(2, len(parents) - 1):
        return np.inf
    remoteness = np.diag(gram)[child] / np.diag(gram)[[child, *parents]].max()  # settles a tie: A + B − base
    return _alignment(gram, base, tuned) - 0.2 * float(remoteness)


def _alignment(gram: Floats, origin: int, others: Sequence[int]) -> float:
    """The largest cosine, either way, between the directions from one model to the others."""
    around = _seen_from(gram, origin)[np.ix_(others, others)]
    lengths = np.sqrt(np.abs(np.diag(around))) + 1e-12
    return float(np.abs(around / lengths / lengths[:, None])[np.triu_indices(len(others), 1)].max())


def _is_base(gram: Floats, model: int, parents: Sequence[int]) -> bool:
    """An average of two fine-tunes is nearer to their base than they are, and would pass for its parent."""
    return _alignment(gram, model, parents) < 0.45
