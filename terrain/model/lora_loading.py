"""Open the LoRAs of `BASE+LORA`, and apply them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from terrain.checkpoint.opening import decode, open_source, open_stored
from terrain.checkpoint.tensors import Checkpoint
from terrain.errors import TerrainError
from terrain.files import digest
from terrain.model.layout import Layout
from terrain.model.lora_merging import merge
from terrain.sources.names import resolve, split_component
from terrain.sources.source import Download, Source


@dataclass(frozen=True)
class UpdatedSource(Source):
    """The files of a base model, and in `merged` its weights once the `updates` are applied."""

    updates: tuple[Source, ...] = ()
    merged: Checkpoint | None = field(default=None, repr=False, compare=False)

    def require_unchanged(self) -> None:
        super().require_unchanged()
        for source in self.updates:
            source.require_unchanged()


@dataclass(frozen=True)
class Sum:
    """`BASE+LORA`, for a base or a LoRA that is not named by a string."""

    base: object
    lora: object


def split_updates(name: object) -> list[object]:
    """The base and the LoRAs of `BASE+LORA`. A + that is part of an existing path separates nothing."""
    if isinstance(name, Sum):
        return [*split_updates(name.base), *split_updates(name.lora)]
    if not isinstance(name, str) or "+" not in name:
        return [name]
    words, names = name.split("+"), list[object]()
    while words:
        joined = ("+".join(words[:count]) for count in range(len(words), 0, -1))
        paths = (path for text in joined for path in (text, text.rpartition("#")[0]))  # less a #component
        path = next((path for path in paths if os.path.exists(os.path.expanduser(path))), "")
        count = path.count("+") + 1
        names.append("+".join(words[:count]))
        words = words[count:]
    return names


def resolve_updates(
    updates: Sequence[object], component: str | None, download: Download
) -> tuple[list[object], str | None]:
    """The files of each named LoRA, and the base's component, which may close the name: `BASE+LORA#unet`."""
    found = []
    for update in updates:
        if isinstance(update, str | os.PathLike):
            name, part = split_component(update)
            update = resolve(name, {}, component=part, download=download)
            if part not in (None, "adapter", update.component):
                component = part
        found.append(update)
    return found, component


def label_of(model: object) -> str:
    return model.name if isinstance(model, Source) else type(model).__name__


def updated(
    base: Checkpoint,
    updates: Sequence[object],
    describe: Callable[[Checkpoint], Layout],
    component: str | None,
) -> Checkpoint:
    """The base after each update in turn: a `Source`, or a state dict."""
    for update in updates:
        try:
            if isinstance(update, Source):
                stored = open_stored(update)
            else:
                from terrain.checkpoint.memory import from_memory

                stored = from_memory(update)
            base = merge(base, decode(replace(stored, base=base)), describe, component)
        except TerrainError as error:
            raise TerrainError(f"cannot apply {label_of(update)}: {error}") from error
    return base


def combined(base: Source | None, updates: Sequence[object], merged: Checkpoint) -> Source | None:
    """The source of the sum, which changes when any of its parts does. None if one of them is in memory."""
    sources = [part for part in (base, *updates) if isinstance(part, Source)]
    if base is None or len(sources) < 1 + len(updates):
        return None
    return replace(
        UpdatedSource(**vars(base)),
        origin="+".join(source.origin for source in sources),
        fingerprint=digest([source.fingerprint for source in sources]),
        warnings=tuple(warning for source in sources for warning in source.warnings),
        updates=tuple(sources[1:]),
        merged=merged,
    )


def weights_of(source: Source) -> Checkpoint:
    """The real weights of a source, with any LoRAs applied."""
    if isinstance(source, UpdatedSource) and source.merged:
        return source.merged
    return open_source(source)
