"""The steps that show in where a model's layers and units went."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median

from terrain.kinship.evidence import Step, step
from terrain.kinship.relation import Relation
from terrain.kinship.transforms import Transform


def layer_steps(relation: Relation) -> Iterator[tuple[str, Step]]:
    """From the layers' sources, and the number of experts."""
    sides, stacks = (relation.a, relation.b), defaultdict(list)
    for (mine, theirs), cosine in relation.links.items():
        if mine.layer is not None and theirs.layer is not None:
            stacks[mine[:3], theirs[:3]].append((mine.layer, theirs.layer, cosine))
    for both, links in stacks.items():
        evidence = "cosine of a layer with its source", median(link[2] for link in links), 0.0
        depths = [
            sum(place[:3] == stack and place.layer is not None for place in side.places)
            for side, stack in zip(sides, both, strict=True)
        ]
        deep = int(depths[1] > depths[0])
        used = [len({link[side] for link in links}) for side in (0, 1)]
        if used[deep] > used[1 - deep] and depths[0] != depths[1]:
            text = f"{used[deep]} layers are copies of {used[1 - deep]}"
            yield "reordered", step(*evidence, text, sides[deep].name)
            continue
        if any(later[1] < earlier[1] for earlier, later in pairwise(sorted(links))):
            moved = sum(link[0] != link[1] for link in links)
            yield "reordered", step(*evidence, f"{moved} of {len(links)} layers are in another place")
        if depths[0] != depths[1]:
            text = f"{min(depths)} of {max(depths)} layers are left"
            yield "pruned", step(*evidence, text, sides[1 - deep].name)
    if bool(relation.a.experts) != bool(relation.b.experts):
        yield from _upcycling(relation)


def _upcycling(relation: Relation) -> Iterator[tuple[str, Step]]:
    if mixed := [m for m in relation.matches if (m.a.address.expert is None) != (m.b.address.expert is None)]:
        mixture = max(relation.a, relation.b, key=lambda side: side.experts)
        evidence = (
            "units of an expert with a counterpart",
            median(m.agreement for m in mixed),
            mixed[0].chance,
        )
        yield "upcycled", step(*evidence, f"each MLP became {mixture.experts} experts", mixture.name)


def new_layers(relation: Relation) -> Iterator[tuple[str, Step]]:
    """Layers of the shallower stack that come from none of the other's."""
    sides, count, total = (relation.a, relation.b), 0, 0
    for both in {(mine[:3], theirs[:3]) for mine, theirs in relation.links if mine.layer is not None}:
        layers = [
            [place for place in side.places if place[:3] == stack and place.layer is not None]
            for side, stack in zip(sides, both, strict=True)
        ]
        shallow = int(len(layers[1]) < len(layers[0]))
        count += len(set(layers[shallow]) - {link[shallow] for link in relation.links})
        total += len(layers[shallow])
    if count and not (relation.a.blocks_left_out or relation.b.blocks_left_out):
        text = f"{count} of {total} layers are new"
        yield "trained", step("share of layers without a source", count / total, 1.0, text)


def space_steps(
    transforms: Sequence[tuple[str, Transform]], names: tuple[str, str]
) -> Iterator[tuple[str, Step]]:
    """From each space's transform, under the plural of what its units are called."""
    groups = defaultdict(list)
    for units, each in transforms:
        if each.rotates:
            groups["rotated", units].append(each)
        elif each.descents:
            groups["permuted", units].append(each)
        if each.factors is not None:
            groups["rescaled", units].append(each)
        if each.sizes[0] != each.sizes[1]:
            grown = 2 * each.copied > abs(each.sizes[0] - each.sizes[1])
            groups["upcycled" if grown else "pruned", units].append(each)
    for (name, units), group in groups.items():
        few, many = (sum(choose(each.sizes) for each in group) for choose in (min, max))
        smaller = {int(each.sizes[1] < each.sizes[0]) for each in group}
        text, made = {
            "rotated": (f"the {units} are in another basis", None),
            "permuted": (f"the {units} are in another order", None),
            "rescaled": (f"the {units} have other scales or signs", None),
            "pruned": (f"{few:,} of {many:,} {units} are left", names[min(smaller)]),
            "upcycled": (f"{few:,} {units} were copied into {many:,}", names[1 - min(smaller)]),
        }[name]
        cosine, chance = median(each.cosine for each in group), median(each.chance for each in group)
        made = made if len(smaller) == 1 else None
        yield name, step("cosine of a unit with its counterpart", cosine, chance, text, made)


def later_models(steps: Mapping[str, Step], names: tuple[str, str]) -> dict[str, str]:
    """The models that the steps point to, each with the first that does. If both are, they are siblings."""
    if "pruned" in steps and not steps["pruned"]["made"]:  # each has lost something that the other has
        return dict.fromkeys(names, "pruned")
    later: dict[str, str] = {}
    for name, each in steps.items():
        if each["made"]:
            later.setdefault(each["made"], name)
    return later
