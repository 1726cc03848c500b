"""Find which adapters describe a checkpoint, under whatever prefix its keys have."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from terrain.aliases import Config
from terrain.errors import TerrainError, first_line
from terrain.model.adapter import Adapter
from terrain.model.node import Context, Node, Tree, is_number
from terrain.model.sites import Incomplete, Mismatch, Site, Weight
from terrain.registry import OWN_PACKAGE, Plugin

Name = tuple[str, ...]
_MOST_ROOTS = 32


@dataclass
class Match:
    """The sites that one adapter finds under one prefix."""

    plugin: Plugin[Adapter]
    root: Name
    sites: list[Site]
    declared: bool  # the adapter was written for the config's model type
    at_home: bool = False  # the adapter declares the component that the keys' prefix names

    @cached_property
    def keys(self) -> set[str]:
        return {weight.key for site in self.sites for weight in site.weights.values()}

    @cached_property
    def merit(self) -> tuple[bool, bool, bool, int, bool, int, bool]:
        """Of two matches that share a tensor, the one with the higher merit is used."""
        matrices = {w.key for site in self.sites for w in site.weights.values() if w.is_matrix}
        outside = self.plugin.package != OWN_PACKAGE
        return (
            self.plugin.package == "draft",  # the user's own file
            self.declared,
            self.plugin.value.general,
            len(matrices),
            outside,
            len(self.keys),
            self.at_home,
        )


@dataclass
class Matcher:
    adapters: Sequence[Plugin[Adapter]]
    config: Config
    context: Context
    failures: dict[str, str] = field(default_factory=dict)  # adapters that crashed
    mismatches: dict[str, str] = field(default_factory=dict)  # why a declared adapter did not fit
    incomplete: str | None = None  # a block that a declared adapter found only a part of

    @property
    def model_type(self) -> str | None:
        return model_type(self.config)

    def match(self, weights: Mapping[Name, Weight]) -> list[Match]:
        """The best matches that share no tensor."""
        tree: Tree = {}
        for name, weight in weights.items():
            branch = tree
            for part in name:
                branch = branch.setdefault(part, {})
            branch[None] = weight
        chosen: list[tuple[Match, list[str]]] = []
        claimed: set[str] = set()
        for numbers in (0, 1):  # a prefix may hold a number, as in `0.auto_model.encoder.layer.0`
            free = [name for name, w in weights.items() if w.key not in claimed and w.is_matrix]
            roots = _roots(free, numbers)
            if not roots and not numbers:
                roots = [()]  # no prefix
            tried = self._attempts(tree, roots, {weight.key for weight in weights.values()})
            found = sorted(tried, key=lambda attempt: attempt[0].merit, reverse=True)
            for match, conflicts in found:
                if not match.keys & claimed:
                    self._refuse_rivals(match, [other for other, _ in found])
                    chosen.append((match, conflicts))
                    claimed |= match.keys
        matches = [self._settle(match, conflicts) for match, conflicts in chosen]
        expected = [p.name for p in self.adapters if self.model_type in p.value.model_types]
        if matches and expected and not any(match.declared for match in matches):
            detail = self.mismatches.get(expected[0], f"they are those of {matches[0].plugin.name}")
            if not self.context.partial and not self.failures.keys() & expected:
                raise TerrainError(f"the config says {self.model_type}, but the tensors do not fit: {detail}")
        return matches

    def _attempts(self, tree: Tree, roots: list[Name], keys: set[str]) -> Iterator[tuple[Match, list[str]]]:
        """A declared adapter that has found every tensor can do no better under another prefix."""
        finished = set()
        for root, plugin in product(roots, self.adapters):
            if plugin.name not in finished and (attempt := self._try(plugin, tree, root)):
                yield attempt
                if attempt[0].declared and attempt[0].keys == keys:
                    finished.add(plugin.name)

    def _try(self, plugin: Plugin[Adapter], tree: Tree, root: Name) -> tuple[Match, list[str]] | None:
        for part in root:
            tree = tree[part]
        written_for = plugin.value.model_types
        context = replace(self.context, conflicts=[], model_type=self.model_type, written_for=written_for)
        declared = self.model_type in written_for
        try:
            described = plugin.value.function(Node(tree, self.config, context, ".".join(root)))
            sites = [site for site in described if site.weights]
        except Mismatch as error:
            if declared:
                self.mismatches.setdefault(plugin.name, str(error))
            if declared and isinstance(error, Incomplete):
                self.incomplete = self.incomplete or str(error)
            return None
        except Exception as error:
            self.failures.setdefault(plugin.name, f"{type(error).__name__}: {first_line(error)}")
            return None
        # A stray embedding or an MLP of a familiar name is not yet an architecture.
        telling = ["attention", "cross_attention", "conv"]
        if declared or context.partial:
            telling.append("mlp")
        if not any(site.kind in telling and site.layer is not None for site in sites):
            return None
        at_home = context.component is not None and context.component in plugin.value.components.values()
        return Match(plugin, root, sites, declared, at_home), context.conflicts

    def _settle(self, match: Match, conflicts: list[str]) -> Match:
        """Refuse a config that contradicts the tensors, unless it is of a type that the adapter cannot read."""
        if not conflicts:
            return match
        if match.declared or self.model_type is None or self.context.heads:
            raise TerrainError(conflicts[0])
        return replace(match, sites=[replace(site, heads=None, heads_inferred=False) for site in match.sites])

    @staticmethod
    def _refuse_rivals(match: Match, others: list[Match]) -> None:
        if match.plugin.package == OWN_PACKAGE:
            return
        for other in others:
            if other.plugin is not match.plugin and other.merit == match.merit and other.keys & match.keys:
                names = f"{match.plugin.name} and {other.plugin.name}"
                raise TerrainError(f"the adapters {names} claim this model alike; choose one with --adapter")


def model_type(config: Config) -> str | None:
    """As transformers or diffusers states it."""
    name = config.get("model_type") or config.get("_class_name")
    return name if isinstance(name, str) else None


def _roots(names: list[Name], numbers: int) -> list[Name]:
    """The commonest prefixes that hold so many numbers and are followed by a numbered layer."""
    counts: Counter[Name] = Counter()
    for name in names:
        marks = [-1, *(index for index, part in enumerate(name) if is_number(part))]
        if len(marks) > numbers + 1:
            counts.update(name[:end] for end in range(marks[numbers] + 1, marks[numbers + 1] + 1))
    return sorted(counts, key=lambda root: (-counts[root], len(root), root))[:_MOST_ROOTS]
