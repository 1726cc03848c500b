"""Pair the weights of two models by kind, role and depth, whatever their names."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.kinship.fingerprint import Place
from terrain.model.layout import Layout
from terrain.model.sites import Address, Weight
from terrain.run.layer_maps import map_layers

Weights = Mapping[Address, Weight]
Pairs = Sequence[tuple[Address, Address]]
Stack = tuple[str | None, str | None]  # component and stack


@dataclass
class Pairing:
    """`layer_map` has, for each stack of the first model, the second model's layer for each of its own."""

    pairs: list[tuple[Address, Address]] = field(default_factory=list)
    layer_map: dict[str, Sequence[int | None]] = field(default_factory=dict)
    layers_by: dict[str, str] = field(default_factory=dict)  # position, name, weights or relative depth


def pair_up(
    a: Weights, b: Weights, stacks: Sequence[tuple[str, str]], sources: Mapping[Place, Place]
) -> Pairing:
    """`sources` has the layer of `b` that each of `a` comes from, if the two are related."""
    pairing = Pairing()
    mine, theirs = _by_stack(a), _by_stack(b)
    if _same_but_split(a, b) and not stacks:
        return Pairing(pair_in_place(a, b))
    for stack, other in _pair_stacks(mine, theirs, stacks).items():
        layers: dict[tuple[bool, int | None], int | None] = {}
        # Convolutions are numbered apart from transformer blocks in the same stack.
        for conv in (True, False):
            first, second = _layers(mine[stack], conv), _layers(theirs[other], conv)
            if first and second:
                found = {layer: sources.get(Place(*stack, conv, layer)) for layer in first}
                traced = {
                    n: to.layer for n, to in found.items() if to and to[:2] == other and to.layer is not None
                }
                chosen, method = map_layers(first, second, traced)
                layers |= {(conv, layer): to for layer, to in zip(first, chosen, strict=True)}
                name = "/".join(filter(None, stack if len({c for c, _ in mine}) > 1 else stack[1:]))
                pairing.layer_map[name], pairing.layers_by[name] = chosen, method
        for address in mine[stack]:
            counts = [address.kind == "conv"] if address.kind != "other" else [False, True]
            options = [layers[c, address.layer] for c in counts if (c, address.layer) in layers]
            for layer in [to for to in options if to is not None] if options else [address.layer]:
                if partner := _partner(address._replace(component=other[0], stack=other[1], layer=layer), b):
                    pairing.pairs.append((address, partner))
                    break
    if not pairing.pairs and not stacks and (pairs := _pair_unwrapped(mine, theirs)):
        return Pairing(pairs)
    return pairing


def _same_but_split(a: Weights, b: Weights) -> bool:
    """The same keys, where one file keeps its modules' states apart, as components, and the other does not."""
    counts = [len({address.component for address in side}) for side in (a, b)]
    keys = [{weight.key for weight in side.values()} for side in (a, b)]
    return min(counts) == 1 < max(counts) and keys[0] == keys[1]


def _pair_unwrapped(
    mine: Mapping[Stack, Weights], theirs: Mapping[Stack, Weights]
) -> list[tuple[Address, Address]]:
    """By key, where one side is the other inside a wrapper, as a Lightning module holds its `model`."""
    pairs = []
    for component, other in _pair_components(mine, theirs).items():
        first, second = _of_component(mine, component), _of_component(theirs, other)
        keys = [{weight.key for weight in side.values()} for side in (first, second)]
        bare, wrapped = sorted(keys, key=lambda names: sum(map(len, names)))
        wrapper = min(wrapped).removesuffix(min(bare))
        if wrapper.endswith(".") and wrapped == {wrapper + key for key in bare}:
            prefixes = ["" if names is wrapped else wrapper for names in keys]
            places = {(prefixes[1] + w.key, repr(w.views)): at for at, w in second.items()}
            found = {at: places.get((prefixes[0] + w.key, repr(w.views))) for at, w in first.items()}
            pairs += [(at, partner) for at, partner in found.items() if partner]
    return pairs


def _of_component(stacks: Mapping[Stack, Weights], component: str | None) -> Weights:
    return {at: w for (c, _), weights in stacks.items() if c == component for at, w in weights.items()}


def _partner(address: Address, weights: Weights) -> Address | None:
    """Each expert meets the MLP that stands in its place, and an MLP meets the first expert."""
    options = address, address._replace(expert=0 if address.expert is None else None)
    return next((option for option in options if option in weights), None)


def pair_in_place(a: Weights, b: Weights) -> list[tuple[Address, Address]]:
    """For two versions of one model: by key where that has the same shape, then by address, then by key."""
    several = any(len({address.component for address in side}) > 1 for side in (a, b))
    matchers: list[Callable[[Address, Weight], Hashable]] = [
        lambda at, weight: (weight.key, repr(weight.views), weight.shape),
        lambda at, weight: at if several else at._replace(component=None),
        lambda at, weight: weight.key,
    ]
    partners: dict[Address, Address] = {}
    for mark in matchers:
        taken = set(partners.values())
        free = {mark(at, weight): at for at, weight in b.items() if at not in taken}
        for at, weight in a.items():
            if at not in partners and (partner := free.pop(mark(at, weight), None)):
                partners[at] = partner
    return [(at, partners[at]) for at in a if at in partners]


def without_idle_aliases(pairs: Pairs, a: Layout, b: Layout) -> list[tuple[Address, Address]]:
    """A weight that is tied in both models is compared once, under its first name."""
    return [(mine, theirs) for mine, theirs in pairs if mine not in a.aliases or theirs not in b.aliases]


def tied_weights(layout: Layout) -> dict[Address, Weight]:
    """Places whose weight is stored elsewhere, such as a head that is the token table."""
    sites = (site for site in layout.sites if "head" not in site.weights)
    return {site.address("head"): site.unembedding for site in sites if site.unembedding} | layout.aliases


def mismatches(
    pairs: Pairs, a: Layout, b: Layout, kinds: Collection[str], resized: Collection[Address] = ()
) -> Json:
    """For the metadata: each model's weights without a partner, and the pairs of two shapes but the `resized`."""
    first, second = (tied_weights(layout) | dict(layout.items()) for layout in (a, b))
    unpaired = []
    for side, layout in enumerate((a, b)):
        paired = {pair[side] for pair in pairs}
        unpaired.append({str(at): w.key for at, w in layout.items() if at.kind in kinds and at not in paired})
    reshaped = [
        {
            "tensors": [first[mine].key, second[theirs].key],
            "shapes": [first[mine].shape, second[theirs].shape],
        }
        for mine, theirs in pairs
        if mine.kind in kinds and mine not in resized and first[mine].shape != second[theirs].shape
    ]
    return {"unpaired": unpaired, "reshaped": reshaped}


def _by_stack(weights: Weights) -> dict[Stack, dict[Address, Weight]]:
    stacks: dict[Stack, dict[Address, Weight]] = defaultdict(dict)
    for address, weight in weights.items():
        stacks[address.component, address.stack][address] = weight
    return stacks


def _pair_stacks(
    mine: Mapping[Stack, Weights], theirs: Mapping[Stack, Weights], given: Sequence[tuple[str, str]]
) -> dict[Stack, Stack]:
    components = _pair_components(mine, theirs)
    stacks: dict[Stack, Stack] = {}
    for component, other in components.items():
        names = [name for c, name in mine if c == component]
        other_names = [name for c, name in theirs if c == other]
        chosen: dict[str | None, str | None] = {a: b for a, b in given if a in names and b in other_names}
        free = [name for name in other_names if name not in chosen.values()]
        chosen |= {name: name for name in names if name in free and name not in chosen}
        deep, other_deep = _deep(mine, component), _deep(theirs, other)
        if len(deep) == len(other_deep) == 1:
            chosen.setdefault(deep[0], other_deep[0])
        elif deep and other_deep and not chosen.keys() & deep:
            raise TerrainError(
                f"cannot tell which stacks to pair: {', '.join(deep)} against {', '.join(other_deep)}. "
                f"Say so, as in --stacks {deep[0]}:{other_deep[0]}"
            )
        stacks |= {(component, name): (other, to) for name, to in chosen.items()}
    for a, b in given:
        if (a, b) not in {(stack[1], to[1]) for stack, to in stacks.items()}:
            options = (", ".join(sorted({name for _, name in side if name})) for side in (mine, theirs))
            raise TerrainError("--stacks {}:{} does not fit; there are {} against {}".format(a, b, *options))
    return stacks


def _deep(stacks: Mapping[Stack, Weights], component: str | None) -> list[str]:
    """The stacks that an adapter named; failing those, any with layers of matrices."""
    layered = {
        name: {at.kind for at, weight in weights.items() if at.layer is not None and weight.is_matrix}
        for (c, name), weights in stacks.items()
        if c == component and name
    }
    return [name for name, kinds in layered.items() if kinds - {"other"}] or [
        n for n in layered if layered[n]
    ]


def _pair_components(
    mine: Mapping[Stack, Weights], theirs: Mapping[Stack, Weights]
) -> dict[str | None, str | None]:
    first, second = ({component for component, _ in side} for side in (mine, theirs))
    if len(first) == len(second) == 1:
        return {first.pop(): second.pop()}
    if shared := first & second - {None}:
        return {component: component for component in sorted(first & second if shared else (), key=str)}
    models = [_main_components(side) for side in (mine, theirs)]
    if all(models):
        return {models[0][0]: models[1][0]}
    several = ", ".join(sorted(filter(None, second if models[0] else first)))
    raise TerrainError(f"one of the files holds several models: {several}. Choose one with --component")


def _main_components(stacks: Mapping[Stack, Weights]) -> list[str | None]:
    """The only component, or None for a model with others saved beside it. Empty if they are all equals."""
    components = {component for component, _ in stacks}
    if len(components) == 1:
        return list(components)
    unnamed = (weights for (component, _), weights in stacks.items() if component is None)
    has_layers = any(at.layer is not None and w.is_matrix for weights in unnamed for at, w in weights.items())
    return [None] if has_layers else []


def _layers(weights: Weights, conv: bool) -> dict[int, dict[tuple[str, str], Weight]]:
    """Each layer's matrices by kind and role, in order of depth."""
    named = any(address.kind.endswith(("attention", "mlp", "conv")) for address in weights)
    layers: dict[int, dict[tuple[str, str], Weight]] = defaultdict(dict)
    for at, weight in weights.items():
        counted = (at.kind == "conv") == conv and (at.kind != "other" or not named)
        if at.layer is not None and weight.is_matrix and counted and not at.expert:
            layers[at.layer][at.kind, at.role] = weight
    return dict(sorted(layers.items()))
