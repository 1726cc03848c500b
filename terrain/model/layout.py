"""Account for every tensor of a checkpoint: measured at an address, tied to another, or skipped."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from terrain import limits
from terrain.checkpoint.tensors import Checkpoint
from terrain.errors import TerrainError, unknown
from terrain.model.adapter import Adapter
from terrain.model.faults import StandIn, find_faults
from terrain.model.matching import Match, Matcher, Name
from terrain.model.node import Context
from terrain.model.promises import LAYERS
from terrain.model.shapes import Fault
from terrain.model.sites import UNFOLDED, Address, Site, Weight
from terrain.model.ties import broken_ties, ties
from terrain.model.unclaimed import biases, unclaimed_sites
from terrain.registry import Plugin

_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass
class Layout:
    """What a checkpoint holds. `adapters` gives the version of each one that matched.

    `aliases` are the places of the tied tensors, and `unread` the skipped keys that hold weights. `faults` has
    the tensors that are empty, flattened, misshapen or missing. `undecided` are measured as plain vectors, since
    nothing shows which of their axes holds the outputs.
    """

    sites: list[Site] = field(default_factory=list)
    tied: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    aliases: dict[Address, Weight] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    faults: dict[str, Fault] = field(default_factory=dict)
    undecided: list[str] = field(default_factory=list)

    def items(self) -> Iterator[tuple[Address, Weight]]:
        """Each stored weight. A product serves its attention block alone, as its factors are here."""
        return ((at, weight) for site in self.sites for at, weight in site.items() if not weight.is_product)

    @property
    def components(self) -> list[str]:
        return sorted({site.component for site in self.sites if site.component})

    @property
    def parameters(self) -> int:
        tensors = (weight.stored for _, weight in self.items())
        return sum({tensor.storage: tensor.parameters for tensor in tensors}.values())

    @property
    def offset_gains(self) -> list[str]:
        """The keys of the norms' gains that are stored less one, so that zeros are a healthy value."""
        return self._gains(offset=True)

    @property
    def plain_gains(self) -> list[str]:
        """The keys of those that an adapter knows to be stored as they are used."""
        return self._gains(offset=False)

    def _gains(self, offset: bool) -> list[str]:
        tied_heads = (site.unembedding for site in self.sites if site.unembedding)
        weights = [*(weight for _, weight in self.items()), *tied_heads]
        norms = (norm for weight in weights for norm in (weight.wiring.before, weight.wiring.after))
        return sorted({norm.gain.key for norm in norms if norm and norm.gain and bool(norm.offset) == offset})

    @property
    def inferred_heads(self) -> list[int]:
        """The head counts that are those of a published model, and that nothing in this one states."""
        return sorted({site.heads for site in self.sites if site.heads and site.heads_inferred})

    def folded(self) -> Layout:
        """With the norms folded into every matrix whose norms are known. The rest say that they are as stored."""
        if not any(weight.foldable for _, weight in self.items()):
            raise TerrainError("nothing can be folded, since no adapter names fixed norms for this model")

        def view(weight: Weight) -> Weight:
            if weight.foldable or not weight.is_matrix:
                return weight.folded
            return replace(weight, note=f"as stored: {UNFOLDED}")

        sites = [
            replace(site, weights={role: view(w) for role, w in site.weights.items()}) for site in self.sites
        ]
        return replace(self, sites=sites, aliases={at: view(weight) for at, weight in self.aliases.items()})

    def only(self, component: str) -> Layout:
        """`model` stands for the sites of no component: the model itself, where others are saved beside it."""
        named: dict[str, str | None] = {"model": None} if not all(s.component for s in self.sites) else {}
        named |= {name: name for name in self.components}
        if component not in named:
            raise unknown("component", component, named)
        sites = [site for site in self.sites if site.component == named[component]]
        aliases = {at: weight for at, weight in self.aliases.items() if at.component == named[component]}
        return replace(self, sites=sites, aliases=aliases)


def describe(
    checkpoint: Checkpoint, adapters: Sequence[Plugin[Adapter]], heads: Mapping[str | None, int]
) -> Layout:
    """A damaged checkpoint is described too, with its faults listed and the rest at their usual addresses."""
    keys = {checkpoint.names.get(key, key): key for key in checkpoint.tensors}
    shapes = {name: checkpoint.tensors[key].shape for name, key in keys.items()}
    found = find_faults(shapes, checkpoint.config, checkpoint.update)
    faults = {keys.get(name, name): fault for name, fault in found.items()}
    try:
        layout = _describe(checkpoint, adapters, heads, faults)
        needed = {weight.key for at, weight in layout.items() if at.kind.endswith(("attention", "mlp"))}
    except TerrainError:
        if faults.keys() <= {LAYERS}:  # an adapter's word on the depth is the more exact
            raise
        layout, needed = None, set()
    confirmed = {key: fault for key, fault in faults.items() if fault.certain or key in needed}
    if layout is None and len(confirmed) == len(faults):
        layout = _describe(checkpoint, [], {}, faults)  # the faults say more than that no adapter fits
    elif layout is None or len(confirmed) < len(faults):
        layout = _describe(checkpoint, adapters, heads, confirmed)
    layout.faults = confirmed or layout.faults
    unusable = {key: fault.kind for key, fault in confirmed.items() if not fault.measurable}
    layout.skipped |= {key: kind for key, kind in unusable.items() if key in checkpoint.tensors}
    layout.tied = ties(_without(layout.sites, unusable))
    if not (layout.faults or checkpoint.update):
        layout.faults = dict(broken_ties(layout.sites, layout.tied, checkpoint.config))
    layout.aliases = {at: weight for at, weight in layout.items() if weight.key in layout.tied}
    layout.sites = _without(layout.sites, layout.tied.keys() | unusable.keys())
    unknown_axes = {key for key, axes in checkpoint.axes.items() if axes == "unknown"}
    layout.undecided = [w.key for _, w in layout.items() if w.key in unknown_axes and not w.is_matrix]
    _check(layout)
    return layout


def _without(sites: Sequence[Site], keys: Collection[str]) -> list[Site]:
    rest = (
        replace(s, weights={role: w for role, w in s.weights.items() if w.key not in keys}) for s in sites
    )
    return [site for site in rest if site.weights]


def _describe(
    checkpoint: Checkpoint,
    adapters: Sequence[Plugin[Adapter]],
    heads: Mapping[str | None, int],
    faults: Mapping[str, Fault],
) -> Layout:
    faults = {key: fault for key, fault in faults.items() if not fault.measurable}
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in faults}
    tensors |= {key: StandIn(fault.shape, "float32") for key, fault in faults.items() if fault.shape}
    checkpoint = replace(checkpoint, tensors=tensors)
    context = Context(heads, checkpoint.flattened, checkpoint.update)
    matcher = Matcher(adapters, checkpoint.config, context)
    layout = Layout(skipped=dict(checkpoint.skipped), failures=matcher.failures, unread={*checkpoint.unread})
    groups, prefixes = _components(checkpoint, adapters, context, layout)
    alone = len(groups) == 1
    for component, weights in groups.items():
        context.component = component
        matches = matcher.match(weights)
        if alone:
            component = None
        elif component and matches:  # one prefix holds a UNet in some files and a transformer in others
            own = matches[0].plugin.value.components.get(prefixes[component])
            component = own if own and own not in groups else component
        layout.adapters |= {match.plugin.name: match.plugin.version for match in matches}
        roots = _name_rivals(matches)
        sites = [replace(site, component=roots[m.root]) for m in matches for site in m.sites]
        sites += list(biases(sites, weights, {key for match in matches for key in match.keys}))
        sites += list(unclaimed_sites(sites, weights, roots, checkpoint.axes))
        layout.sites += [replace(site, component=_joined(component, site.component)) for site in sites]
    if matcher.incomplete and not layout.adapters:
        layout.faults["the attention"] = Fault("missing", f"{matcher.incomplete}.")
    layout.skipped |= {w.key: site.skip for site in layout.sites if site.skip for w in site.weights.values()}
    layout.sites = [site for site in layout.sites if not site.skip]
    return layout


def _components(
    checkpoint: Checkpoint, adapters: Sequence[Plugin[Adapter]], context: Context, layout: Layout
) -> tuple[dict[str | None, dict[Name, Weight]], dict[str, str]]:
    """The weights and the prefix of each model in a file, by the prefixes that adapters declare."""
    declared = {f"{p}.": name for plugin in adapters for p, name in plugin.value.components.items()}
    declared |= {f"{prefix}.": name for prefix, name in checkpoint.components.items()}
    prefixes = tuple(sorted(declared, key=len, reverse=True))
    groups: dict[str | None, dict[Name, Weight]] = defaultdict(dict)
    found = {}
    for key in sorted(checkpoint.tensors, key=_natural_order):
        if not checkpoint.tensors[key].size:
            layout.skipped[key] = "an empty placeholder"
            continue
        name, component = _WRAPPERS.sub("", _WRAPPERS.sub("", checkpoint.names.get(key, key))), None
        if name.startswith(prefixes):
            prefix = next(filter(name.startswith, prefixes))
            name, component = _WRAPPERS.sub("", name.removeprefix(prefix)), declared[prefix]
            if component is None:
                layout.skipped[key] = f"a second copy of the weights, under {prefix}"
                layout.unread.add(key)
                continue
            found[component] = prefix.removesuffix(".")
        parts = tuple(context.parts(name))
        if not parts or parts in groups[component]:
            parts = (key, "")
        groups[component][parts] = Weight(key, checkpoint.tensors[key])
    return groups, found


def _natural_order(key: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in key.split(".")]


def _name_rivals(matches: list[Match]) -> dict[Name, str | None]:
    """Where two matches would share addresses, as a teacher and a student do, their prefixes name them."""
    addresses = []
    for match in matches:
        own = [address for site in match.sites if not site.skip for address, _ in site.items()]
        if len(set(own)) < len(own):
            twice = next(address for address in own if own.count(address) > 1)
            raise TerrainError(f"the adapter {match.plugin.name} puts two weights at {twice}")
        addresses += own
    if len(set(addresses)) == len(addresses):
        return {match.root: None for match in matches}
    return {match.root: _joined(*match.root) for match in matches}


def _joined(*names: str | None) -> str | None:
    return ".".join(filter(None, names)) or None


def _check(layout: Layout) -> None:
    if not layout.sites and not layout.faults:
        raise TerrainError("the checkpoint holds no floating-point tensors")
    for _, weight in layout.items():
        if weight.is_matrix:
            short, long = sorted([weight.shape[0], weight.size // weight.shape[0]])
            limits.check(f"the shorter side of {weight.key}", short, limits.SHORT_SIDE)
            limits.check(f"the longer side of {weight.key}", long, limits.LONG_SIDE)
