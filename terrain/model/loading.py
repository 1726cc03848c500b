"""From whatever the user names to a described model."""

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from terrain.aliases import Json
from terrain.checkpoint.lora import Update
from terrain.checkpoint.opening import open_memory, open_source
from terrain.checkpoint.tensors import Checkpoint, Floats
from terrain.errors import TerrainError
from terrain.files import digest
from terrain.formatting import first_few
from terrain.model.adapter import Adapter, presets
from terrain.model.arrays import find, head_of
from terrain.model.building import initialise
from terrain.model.layer_choice import LayerRanges, Layers, Place
from terrain.model.layout import Layout, describe
from terrain.model.lora_loading import (
    UpdatedSource,
    combined,
    label_of,
    resolve_updates,
    split_updates,
    updated,
    weights_of,
)
from terrain.model.sites import Address, Site
from terrain.registry import Plugin, drafts, plugins
from terrain.sources.names import resolve, split_component
from terrain.sources.source import Download, Source

Heads = int | Mapping[str, int] | None


@dataclass
class Model:
    """A model with its sites. `source` is None for one in memory."""

    name: str
    source: Source | None
    config: Json
    layout: Layout
    component: str | None
    heads: Heads
    update: bool
    untrained: str | None = None  # the seed and libraries that initialised it, if it has no trained weights
    layers: LayerRanges | None = None  # those to measure, if not all
    folded: bool = False

    def __repr__(self) -> str:
        adapters = ", ".join(self.layout.adapters) or "none"
        return f"<Model {self.name}: {self.layout.parameters:,} parameters, adapter {adapters}>"

    @cached_property
    def origin(self) -> str:
        """Which model this is: two with different origins never share a result file."""
        if self.source is None:
            return f"memory:{uuid.uuid4().hex}"
        part = f"#{self.component}" if self.component else ""
        return self.source.origin + part + (" untrained" if self.untrained else "") + self._selection

    @property
    def _selection(self) -> str:
        return (" folded" if self.folded else "") + (f" layers {self.layers}" if self.layers else "")

    @cached_property
    def _places(self) -> frozenset[Place]:
        return self.layers.places(self.layout.sites) if self.layers else frozenset()

    def measures(self, place: Site | Address) -> bool:
        """Whether it is in the chosen layers."""
        return not self.layers or (place.component, place.stack, place.layer) in self._places

    def narrowed(self, layers: Layers, view: str, rename: bool = True) -> Model:
        """With some layers chosen, or its matrices folded. It has its own origin, and so its own results."""
        if layers is None and view == "stored":
            return self
        try:
            layout = self.layout.folded() if view == "folded" else self.layout
            ranges = None if layers is None else LayerRanges.of(layers)
            if ranges:
                ranges.places(layout.sites)
        except TerrainError as error:
            raise TerrainError(f"{self.name}: {error}") from error
        model = replace(self, layout=layout, layers=ranges, folded=view == "folded")
        return replace(model, name=self.name + model._selection.replace(" ", "-")) if rename else model

    def weight(
        self,
        role: str,
        layer: int | None = None,
        head: int | None = None,
        *,
        folded: bool = False,
        stack: str | None = None,
        kind: str | None = None,
        expert: int | None = None,
    ) -> Floats:
        """One weight's values, as `[out, in]`.

        Args:
            role: As `terrain inspect` lists it, such as "q", "up" or "token".
            layer: Its layer's number. A negative one counts from the end of its stack.
            head: For q, k and v, just that head's rows; for o, its columns.
            folded: With the norms on its two sides folded in.
            stack, kind, expert: Needed only where several weights have that role and layer.

        Example:
            >>> w_q = terrain.inspect("openai-community/gpt2").weight("q", layer=5, head=5, folded=True)
        """
        place = {"stack": stack, "kind": kind, "layer": layer, "expert": expert, "component": None}
        site, weight = find(self.layout.sites, role, place)
        weight = weight.folded if folded else weight
        return np.asarray(weight if head is None else head_of(site, role, weight, head))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the weights, and with the way that they are read: with the sites, whatever made them."""
        if self.untrained or not self.source:
            return digest(self.origin, self.untrained, self.layout.adapters, self.heads)
        sites = repr(self.layout.sites)
        return digest(self.origin, self.source.fingerprint, sites, sorted(self.layout.faults))

    def require_values(self) -> None:
        for _, weight in self.layout.items():
            if self.update and isinstance(weight.stored, Update) and (method := weight.stored.needs_base):
                raise TerrainError(
                    f"{self.name} is {method}, whose update depends on the base model; name both, as in "
                    f"BASE+{self.name}"
                )
        if self.source is None and not all(weight.stored.at_hand for _, weight in self.layout.items()):
            raise TerrainError(f"{self.name} has tensors on the meta device, which hold no values to measure")

    def record(self) -> Json:
        """What a result file says about the model."""
        source = self.source
        return {
            "name": self.name,
            "origin": self.origin,
            "fingerprint": self.fingerprint,
            "repo": source.repo if source and not isinstance(source, UpdatedSource) else None,
            "revision": source and source.revision,
            "files": [file.name for file in source.files] if source and not self.untrained else [],
            "untrained": bool(self.untrained),
            "parameters": self.layout.parameters,
            "update": self.update,
            "view": "folded" if self.folded else "stored",
            "layers": self.layers and str(self.layers),
            "inferred_heads": self.layout.inferred_heads,
            "adapters": self.layout.adapters,
            "tied": self.layout.tied,
            "skipped": self.layout.skipped,
            "unread": sorted(self.layout.unread),
            "faults": {key: {"kind": f.kind, "text": f.text} for key, f in self.layout.faults.items()},
            "head_sizes": {s.weights["o"].key: s.head_size for s in self.layout.sites if s.head_size},
            "offset_gains": self.layout.offset_gains,
            "plain_gains": self.layout.plain_gains,
            "warnings": [*(source.warnings if source else ()), *_undecided(self.layout.undecided)],
        }


def _undecided(keys: Sequence[str]) -> list[str]:
    if not keys:
        return []
    named = first_few(keys, 4)
    return [f"Nothing shows which axis holds the outputs of {named}, so only the values are checked."]


def locate(
    name: str | os.PathLike[str], *, revision: str | None = None, subfolder: str | None = None
) -> Source:
    """Find a model's files, and download them if need be.

    Args:
        name: A preset, Hub id or path.
        revision: A branch, tag or commit on the Hub.
        subfolder: A folder inside the repository.

    Returns:
        Its `Source`.

    Example:
        terrain.locate("t5-small").folder
    """
    return resolve(name, presets(), revision=revision, subfolder=subfolder)


def load(
    model: object,
    *,
    name: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    component: str | None = None,
    heads: Heads = None,
    adapter: str | os.PathLike[str] | None = None,
    download: Download = "all",
    untrained_seed: int | None = None,
) -> Model:
    """Describe a preset, Hub id, path, module or state dict. `NAME#unet` is short for `component="unet"`.

    `BASE+LORA` is the base with a LoRA applied.
    With `untrained_seed`, the weights are not the model's own but a fresh initialisation of its config.
    """
    if isinstance(model, Model):
        return model
    model, *updates = split_updates(model)
    if any(isinstance(part, Model) for part in (model, *updates)):
        raise TerrainError("to apply a LoRA, give its name and the base's, and not what `inspect` returns")
    updates, component = resolve_updates(updates, component, download)
    source, untrained, picked = None, None, None
    if isinstance(model, str | os.PathLike):
        picked = split_component(model)[1]
        model, component = split_component(model, component)
        download = download if untrained_seed is None else "config"
        source = resolve(
            model, presets(), revision=revision, subfolder=subfolder, component=component, download=download
        )
        if updates:  # the user has said which apply
            source = replace(source, adapters_beside=())
    label = source.name if source else type(model).__name__
    if untrained_seed is None:
        checkpoint = open_source(source) if source else open_memory(model)
    try:
        if untrained_seed is not None:
            config = source.config if source else open_memory(model).config
            module, untrained = initialise(config, untrained_seed)
            checkpoint = open_memory(module)
        elif updates:
            part = (source and source.component) or component
            checkpoint = updated(checkpoint, updates, lambda each: _describe(each, None, None), part)
            source, label = combined(source, updates, checkpoint), "+".join([label, *map(label_of, updates)])
        layout = _describe(checkpoint, adapter, heads)
        if source and source.component:
            component = source.component
            layout.sites = [replace(site, component=site.component or component) for site in layout.sites]
            layout.aliases = {
                a._replace(component=a.component or component): w for a, w in layout.aliases.items()
            }
        elif component and layout.components:
            layout = layout.only(component)
        else:
            if picked and picked not in _names_of_whole(checkpoint, layout):
                raise TerrainError(f"it holds one model, and no component {picked!r}")
            component = None
    except TerrainError as error:
        raise TerrainError(f"{label}: {error}") from error
    name = name or "-".join(filter(None, [label, component, untrained and "untrained"]))
    name = name.encode(errors="replace").decode()  # a file's name need not be UTF-8, and a table's text must
    return Model(name, source, checkpoint.config, layout, component, heads, checkpoint.update, untrained)


def as_written_out_update(model: Model, given: object) -> Model:
    """A file of a LoRA's products B·A. As in the LoRA, adapters name its few weights without the rest."""
    if model.layout.adapters or model.component or isinstance(given, Model):
        return model
    checkpoint = weights_of(model.source) if model.source else open_memory(given)
    return replace(model, layout=_describe(replace(checkpoint, update=True), None, model.heads))


def _names_of_whole(checkpoint: Checkpoint, layout: Layout) -> set[str | None]:
    """What `FILE#NAME` may call a file's only model."""
    installed = plugins(Adapter).working
    matched = [installed[name].value for name in layout.adapters if name in installed]
    declared = {name for adapter in matched for name in adapter.components.values()}
    whole = ["model", "adapter"] if checkpoint.update else ["model"]
    return {*whole, *checkpoint.components.values(), *layout.adapters, *declared}


def _describe(checkpoint: Checkpoint, adapter: str | os.PathLike[str] | None, heads: Heads) -> Layout:
    counts: dict[str | None, int] = {}  # by stack, with None for all of them
    if isinstance(heads, int):
        counts[None] = heads
    elif heads:
        counts.update(heads.items())
    if any(count < 1 for count in counts.values()):
        raise TerrainError("a head count has to be positive")
    adapters = _chosen_adapters(adapter) if adapter else list(plugins(Adapter).working.values())
    layout = describe(checkpoint, adapters, counts)
    if adapter and not layout.adapters and not layout.faults:
        why = next(iter(layout.failures.values()), "`terrain plugin check` says why")
        raise TerrainError(f"the adapter {adapter} does not match this model ({why})")
    stacks = {site.stack for site in layout.sites if site.is_block}
    if (strays := counts.keys() - stacks - {None}) and not layout.faults:
        raise TerrainError(f"there is no attention in a stack {min(map(str, strays))!r} to give heads to")
    return layout


def _chosen_adapters(adapter: str | os.PathLike[str]) -> list[Plugin[Adapter]]:
    """The installed adapter of that name, or those that the user's own Python file defines."""
    if not (path := os.fspath(adapter)).endswith(".py"):
        return [plugins(Adapter)[path]]
    if not (found := drafts(path, Adapter)):
        raise TerrainError(f"{path} defines no adapter: decorate its function with @terrain.adapter()")
    return found
