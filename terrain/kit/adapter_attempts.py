"""Run an adapter as terrain does, and keep what terrain discards: the names that it missed, and its errors."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from terrain.checkpoint.tensors import Checkpoint
from terrain.errors import TerrainError, first_line
from terrain.model.adapter import Adapter
from terrain.model.layer_norms import OWN, NormKind
from terrain.model.layout import Layout, describe
from terrain.model.node import Node, Part
from terrain.model.sites import Site, Weight
from terrain.registry import Plugin


@dataclass
class Attempt:
    """One call of the adapter, under one prefix."""

    conflicts: list[str]
    sites: list[Site] = field(default_factory=list)
    found: set[str] = field(default_factory=set)  # keys
    missed: list[str] = field(default_factory=list)  # names that lead to no tensor
    needed: list[str] = field(default_factory=list)  # those of them without which a site is not whole
    needed_norms: list[str] = field(default_factory=list)  # and those without which a block is not folded
    stacks: dict[str, bool] = field(default_factory=dict)  # whether each path given to `layers` has any
    error: Exception | None = None

    @property
    def merit(self) -> tuple[int, int, bool]:
        return len(self.found), sum(self.stacks.values()), self.error is not None


@dataclass(frozen=True)
class _RecordingNode(Node):
    attempt: Attempt = field(default_factory=lambda: Attempt([]))

    def layers(self, stack: str, path: str, **keys: Any) -> Iterator[Self]:
        self.attempt.stacks[path] = self.attempt.stacks.get(path) or bool(self[path].numbers)
        return super().layers(stack, path, **keys)

    def pre_norm(self, kind: NormKind | None, *sites: Site, **norms: Part | None) -> Iterator[Site]:
        self._need_norms(kind, sites, norms)
        return super().pre_norm(kind, *sites, **norms)

    def parallel(self, kind: NormKind | None, *sites: Site, **norms: Part | None) -> Iterator[Site]:
        self._need_norms(kind, [site for site in sites if site.kind != "mlp"], norms)  # `norm2` is optional
        return super().parallel(kind, *sites, **norms)

    def post_norm(self, kind: NormKind | None, *sites: Site, **norms: Part | None) -> Iterator[Site]:
        self._need_norms(kind, sites, norms)
        return super().post_norm(kind, *sites, **norms)

    def _need_norms(
        self, kind: NormKind | None, sites: Sequence[Site], norms: Mapping[str, Part | None]
    ) -> None:
        """A block's own norm that is named, and is not there, would silently leave the block unfolded."""
        if not self._kind(kind):
            return
        roles = [role for site in sites if site.weights for role in OWN.get(site.kind, ())]
        for role in roles:
            part = norms.get(role)
            if part is not None and not (gain := self._weight(part)):
                self.attempt.needed_norms.append(gain.key)

    def _site(self, kind: str, roles: Mapping[str, Part]) -> Site:
        site = super()._site(kind, roles)
        self.attempt.found |= {weight.key for weight in site.weights.values()}
        for role, part in roles.items():
            if role in site.weights:
                continue
            options = [self[option] for option in part.split("|")] if isinstance(part, str) else [part]
            names = [option.key if isinstance(option, Weight) else option.path for option in options]
            self.attempt.missed += names
            if site.weights and (roles.keys() == set("qkvo") or (kind == "mlp" and role in ("up", "down"))):
                self.attempt.needed += names
        return site


def attempt_adapter(plugin: Plugin[Adapter], checkpoint: Checkpoint) -> tuple[Attempt, Layout | str]:
    """The attempt that got furthest, and the layout that terrain makes or its reason for making none."""
    attempts: list[Attempt] = []

    def recorded(node: Node) -> list[Site]:
        attempts.append(attempt := Attempt(node.context.conflicts))
        root = _RecordingNode(**{f.name: getattr(node, f.name) for f in fields(node)}, attempt=attempt)
        try:
            for site in plugin.value.function(root):
                if not isinstance(site, Site):
                    raise TypeError(
                        f"it yields a {type(site).__name__} and not a Site; is `yield from` meant?"
                    )
                if site.weights:
                    attempt.sites.append(site)
        except Exception as error:
            attempt.error = error
            raise
        return attempt.sites

    layout: Layout | str
    try:
        layout = describe(checkpoint, [replace(plugin, value=replace(plugin.value, function=recorded))], {})
    except TerrainError as error:
        layout = str(error)
    return max(attempts, key=lambda attempt: attempt.merit, default=Attempt([])), layout


def located(error: BaseException, function: object) -> str:
    """An exception, with the last line of the plugin's own file that it came through."""
    file = getattr(getattr(function, "__code__", None), "co_filename", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    where = f" at {Path(str(file)).name}:{lines[-1]}" if lines else ""
    return f"{type(error).__name__}{where}: {first_line(error)}"
