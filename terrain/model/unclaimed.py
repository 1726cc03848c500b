"""Give an address to every tensor that no adapter named."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from terrain.checkpoint.tensors import Axes
from terrain.model.matching import Name
from terrain.model.node import is_number
from terrain.model.sites import Address, Site, Weight

_MASK = re.compile(r"masked_bias|causal_mask|IGNORE|mask_value|_?neg_inf")
_ROTARY = re.compile(r"inv_freq|(cos|sin)_cached|rotary_(cos|sin)|freqs_(cos|sin)")
_ALIASES = {"gamma": "weight", "beta": "bias"}
_ASSUMED = "read as a plain convolution: if it is a transposed one, inputs and outputs are exchanged"


def biases(sites: Sequence[Site], weights: Mapping[Name, Weight], claimed: set[str]) -> Iterator[Site]:
    """The bias beside each named weight, cut into the same rows where the weight is fused."""
    names = {weight.key: name for name, weight in weights.items()}
    for site in sites:
        found = {}
        for role, weight in site.weights.items():
            *module, last = names[weight.key]
            bias = weights.get((*module, last.replace("weight", "bias").replace("gamma", "beta")))
            if site.skip or not bias or bias.key in claimed or len(bias.shape) != 1:
                continue
            if bias := weight.rows_of(bias):
                found[f"{site.kind}.{role}.bias".removeprefix("other.")] = bias
        if found:
            yield Site(site.stack, "other", site.layer, found, site.expert, component=site.component)


def unclaimed_sites(
    sites: Sequence[Site],
    weights: Mapping[Name, Weight],
    roots: Mapping[Name, str | None],
    axes: Mapping[str, Axes],
) -> Iterator[Site]:
    """Plain matrices, convolutions and vectors, placed by the first number in their names.

    `roots` maps the prefixes under which adapters matched to their components.
    """
    claimed = {weight.key: site for site in sites for weight in site.weights.values()}
    places = defaultdict(set)
    for name, weight in weights.items():
        if site := claimed.get(weight.key):
            places[_block(name, _root(name, roots))].add((site.stack, site.layer))
    taken = {address for site in sites for address, _ in site.items()}
    shared = _shared_prefix(list(weights))
    for name, weight in weights.items():
        if weight.key in claimed:
            continue
        if constant := _constant(name, weight.shape):
            yield Site(None, "other", None, {"constant": weight}, skip=constant)
            continue
        root = _root(name, roots) if roots else shared
        block = _block(name, root)
        stack, layer, rest = None, None, name[len(root) :]
        if block:
            stack, layer, rest = ".".join(block[len(root) : -1]) or None, int(block[-1]), name[len(block) :]
            if len(places[block]) == 1:  # the adapter has placed its neighbours
                [(named_stack, named_layer)] = places[block]
                if named_layer is not None:
                    stack, layer = named_stack, named_layer
        if "norm" in "".join(rest).lower():
            rest = tuple(_ALIASES.get(part, part) for part in rest)
        role = ".".join(rest).removesuffix(".weight") or "weight"
        for kind, expert, view in _views(name, weight, axes.get(weight.key)):
            address = Address(roots.get(root), stack, kind, layer, role, expert)
            if address in taken:
                address = address._replace(role=weight.key)
            taken.add(address)
            yield Site(stack, kind, layer, {address.role: view}, expert, component=address.component)


def _constant(name: Name, shape: tuple[int, ...]) -> str | None:
    """What a stored constant is. The value that fills a mask may be infinite, and is no fault."""
    last, sides = name[-1], [n for n in shape if n > 1]
    square = len(shape) > 1 and shape[-1] == shape[-2] > 1
    causal = last in ("bias", "tril") and square and len(sides) == 2 and (len(shape) > 2 or last == "tril")
    of_attention = last.endswith("mask") and (not sides or (square and "att" in ".".join(name).lower()))
    if causal or of_attention or _MASK.fullmatch(last):
        return "an attention mask, not a weight"
    return "rotary frequencies, not a weight" if _ROTARY.fullmatch(last) else None


def _root(name: Name, roots: Collection[Name]) -> Name:
    """As much of an adapter's prefix as the name shares."""
    common = (common_start([name[:-1], root]) for root in roots)
    return max(common, key=len, default=())


def _block(name: Name, root: Name) -> Name:
    """The name up to its first number after the root; empty if it has none."""
    return next((name[: i + 1] for i in range(len(root), len(name)) if is_number(name[i])), ())


def _shared_prefix(names: list[Name]) -> Name:
    """A wrapper's prefix: what all names start with, short of the list of layers and of the module's name."""
    return common_start([(_block(name, ()) or name)[:-2] for name in names])


def common_start(names: list[Name]) -> Name:
    """The parts that all names start with."""
    shared = []
    for parts in zip(*names, strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return tuple(shared)


def _views(name: Name, weight: Weight, axes: Axes | None) -> Iterator[tuple[str, int | None, Weight]]:
    """The kind, the expert and the view of each weight in a tensor."""
    shape, text = weight.shape, ".".join(name)
    if axes == "unknown":
        yield "other", None, weight.reshape(-1)
    elif len(shape) == 3 and re.search("expert|switch_mlp", text, re.IGNORECASE):
        yield from (("other", expert, weight[expert]) for expert in range(shape[0]))
    elif len(shape) > 2 and name[-1] in ("weight", "kernel") and "norm" not in text.lower()[-20:]:
        if axes == "in, out":
            weight = weight.transpose(1, 0, *range(2, len(shape)))
        elif axes is None and shape[1] > 1 and math.prod(shape[2:]) > 1:  # depthwise and 1×1 ones are plain
            weight = replace(weight, note=_ASSUMED)
        yield "conv", None, weight
    elif sum(n > 1 for n in shape) < 2:
        yield "other", None, weight if len(shape) == 1 else weight.reshape(-1)
    else:
        table = re.search(r"(embed(?!der)\w*|lm_head)(\.weight)?$", text, re.IGNORECASE)
        matrix = weight.squeeze()
        if len(matrix.shape) > 2:
            matrix = matrix.reshape(-1, shape[-1])
        yield "embedding" if table else "other", None, matrix
