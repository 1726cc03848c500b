"""A base model with a LoRA's updates applied, as one checkpoint under the base's own keys."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from terrain.checkpoint.lora import Update
from terrain.checkpoint.tensors import Checkpoint, Tensor
from terrain.errors import TerrainError
from terrain.model.layout import Layout
from terrain.model.lora_rearranging import Piecewise
from terrain.model.sites import Address, Weight

Piece = tuple[Weight, Weight]  # a view of the base, and the view of the LoRA that belongs there
_NUMBER = re.compile(r"(?<![^._])\d+(?![^._])")
_HEAD = "lm_head.weight"
_GENERATES = re.compile(r"(ForCausalLM|LMHeadModel)\b")  # the classes that have such a head


def merge(
    base: Checkpoint, lora: Checkpoint, describe: Callable[[Checkpoint], Layout], component: str | None
) -> Checkpoint:
    """Every tensor of the LoRA is placed, or it raises. Only other models of a pipeline are left out.

    `component` is the base's name within its pipeline, if that is known.
    """
    if not lora.update:
        raise TerrainError("it is a whole model, and not a LoRA")
    if base.update:
        raise TerrainError("the name before the + is a LoRA too; a base model has to come first")
    try:
        theirs = describe(lora)
    except TerrainError:  # its gaps confuse the adapters, so names alone have to place it
        theirs = Layout()
    merger = _Merger(base, describe(base), lora, theirs)
    merged = replace(base, tensors=dict(base.tensors), skipped=dict(base.skipped), names=dict(base.names))
    plans = merger.plans(component)
    for part, keys in merger.groups.items():
        if part in plans:
            merger.apply(plans[part], merged)
        else:
            merged.skipped |= dict.fromkeys(keys, "an update of another model of the pipeline")
    return merged


@dataclass
class _Plan:
    """Where some of a LoRA's tensors go: each to a key of the base, or in pieces, or beside the others."""

    whole: dict[str, str] = field(default_factory=dict)
    pieces: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    new: list[str] = field(default_factory=list)

    @property
    def targets(self) -> set[str]:
        return {*self.whole.values(), *self.pieces}


@dataclass
class _Merger:
    base: Checkpoint
    ours: Layout
    lora: Checkpoint
    theirs: Layout

    @cached_property
    def groups(self) -> dict[str | None, list[str]]:
        """The LoRA's keys, by the model of a pipeline that they update."""
        groups = defaultdict(list)
        for key in self.lora.tensors:
            places = self._places.get(key)
            groups[places[0][0].component if places else None].append(key)
        return groups

    def plans(self, component: str | None) -> dict[str | None, _Plan]:
        """Of a LoRA for several models, a base that is one model takes the part that fits it."""
        if len(self.groups) == 1:
            [part] = self.groups
            return {part: self._plan(part)}
        if component is not None and component in self.groups:
            return {component: self._plan(component)}
        plans, errors = {}, []
        for part in self.groups:
            try:
                plans[part] = self._plan(part)
            except TerrainError as error:
                if part in self.ours.components:
                    raise
                errors.append(error)
        if not plans:
            raise errors[0]
        targets = [target for plan in plans.values() for target in plan.targets]
        if len(set(targets)) < len(targets):
            names = " and ".join(sorted(map(str, plans)))
            raise TerrainError(
                f"its updates of {names} fit the base alike; say which that is with --component"
            )
        return plans

    def apply(self, plan: _Plan, merged: Checkpoint) -> None:
        """An update changes a weight in place, and so all that is tied to it. A whole tensor unties it."""
        tensors = self.lora.tensors
        copies = {key: target for key, target in plan.whole.items() if not isinstance(tensors[key], Update)}
        for key in plan.new:
            merged.tensors[key], merged.names[key] = tensors[key], self._name(key)
        merged.tensors |= {target: tensors[key] for key, target in copies.items()}
        self._untie(merged, set(copies.values()), [tensors[key] for key in plan.new])
        updates = [(target, tensors[key]) for key, target in plan.whole.items() if key not in copies]
        for target, pieces in plan.pieces.items():
            updates.append((target, Piecewise(merged.tensors[target].shape, "float32", tuple(pieces))))
        for target, update in updates:
            assert isinstance(update, Update)
            twins = [] if target in copies.values() else self._twins(target) - {*copies.values()}
            update.apply(merged, target, twins)
        if self._table:
            rows = merged.tensors[self._table].shape[0]
            if rows != self.base.tensors[self._table].shape[0]:
                merged.config = merged.config | {"vocab_size": rows}

    def _untie(self, merged: Checkpoint, replaced: set[str], added: Sequence[Tensor]) -> None:
        """Where the table was the head too, and the LoRA replaces only one of them, they become two tensors."""
        if not self._table or not self._head_is_absent:
            return
        has_head = any(tensor.shape == merged.tensors[self._table].shape for tensor in added)
        generates = _GENERATES.search(str(self.base.config.get("architectures")))
        if self._table in replaced and generates and not has_head:
            merged.tensors[_HEAD], has_head = self.base.tensors[self._table], True
        if has_head:
            merged.config = merged.config | {"tie_word_embeddings": False}

    def _plan(self, part: str | None) -> _Plan:
        plan = _Plan()
        for key in self.groups[part]:
            tensor, name = self.lora.tensors[key], self._name(key)
            is_update, in_a_layer = isinstance(tensor, Update), bool(_NUMBER.search(name))
            if target := self._by_name(name, part):
                plan.whole[key] = target
            elif pieces := self._by_address(key, part):
                self._add_pieces(plan, key, pieces)
            elif not is_update and not in_a_layer:
                plan.new.append(key)
            elif self._table and self._head_is_absent and not in_a_layer:  # its shape is checked below
                plan.whole[key] = self._table
            else:
                raise TerrainError(f"it updates {name}, and the base has no such weight")
        shapes = {target: self.base.tensors[target].shape for target in plan.whole.values()}
        for key, target in plan.whole.items():
            tensor, shape = self.lora.tensors[key], shapes[target]
            if isinstance(tensor, Update):
                fits = tensor.fits(shape)
                if tensor.replaces:
                    shapes[target] = tensor.shape
            else:  # a new head may have another number of rows
                fits = tensor.shape == shape or (tensor.shape[1:] == shape[1:] and not _NUMBER.search(target))
                shapes[target] = tensor.shape
            if not fits:
                raise TerrainError(
                    f"its {self._name(key)} is {list(tensor.shape)}, and the base's is {list(shape)}"
                )
        return plan

    def _add_pieces(self, plan: _Plan, key: str, pieces: list[Piece]) -> None:
        tensor = self.lora.tensors[key]
        first = pieces[0][0]
        same_views = all(
            target.key == first.key and target.views == change.views for target, change in pieces
        )
        if first.stored.shape == tensor.shape and same_views:
            plan.whole[key] = first.key
        elif isinstance(tensor, Update) and not tensor.needs_base:
            for piece in pieces:
                plan.pieces[piece[0].key].append(piece)
        else:
            what = tensor.needs_base if isinstance(tensor, Update) else "a whole module"
            raise TerrainError(
                f"{self._name(key)} is {what}, and the base arranges that weight differently; "
                "use the base in the layout that the LoRA was trained on"
            )

    def _name(self, key: str) -> str:
        return self.lora.names.get(key, key)

    def _parts(self, name: str) -> tuple[str, ...]:
        return tuple((name.replace("_", ".") if self.lora.flattened else name).split("."))

    def _by_name(self, name: str, part: str | None) -> str | None:
        """The one key with this name, where either may have a prefix that the other lacks."""
        parts = self._parts(name)
        for start in range(max(len(parts) - 1, 1)):
            found = self._endings.get(parts[start:], [])
            if part in self.ours.components:
                found = [(key, whole) for key, whole in found if self._components.get(key, part) == part]
            # Prefixes that differ on both sides could be those of two towers.
            keys = [key for key, whole in found if whole] or [key for key, _ in found if start == 0]
            if len(keys) == 1:
                return keys[0]
            if parts[start].isdigit():
                break
        return None

    def _by_address(self, key: str, part: str | None) -> list[Piece] | None:
        """The base's view of each role that the tensor has, if it has them all."""
        pieces = []
        for address, change in self._places.get(key, ()):
            same_role = self._by_role.get((address.kind, address.layer, address.role, address.expert), [])
            found = [(at, weight) for at, weight in same_role if weight.shape == change.shape]
            if part in self.ours.components:
                found = [(at, weight) for at, weight in found if at.component == part]
            found = [(at, weight) for at, weight in found if at.stack == address.stack] or found
            if len(found) != 1:
                return None
            [(at, weight)] = found
            if (at.component, at.stack) in self._counted:
                return None
            pieces.append((weight, change))
        complete = sum(change.size for _, change in pieces) == self.lora.tensors[key].size
        return pieces if complete else None

    @cached_property
    def _places(self) -> dict[str, list[tuple[Address, Weight]]]:
        places = defaultdict(list)
        for address, weight in [*self.theirs.items(), *self.theirs.aliases.items()]:
            places[weight.key].append((address, weight))
        return places

    @cached_property
    def _by_role(self) -> dict[object, list[tuple[Address, Weight]]]:
        found: dict[object, list[tuple[Address, Weight]]] = defaultdict(list)
        for at, weight in [*self.ours.items(), *self.ours.aliases.items()]:
            found[at.kind, at.layer, at.role, at.expert].append((at, weight))
        return found

    @cached_property
    def _counted(self) -> set[tuple[str | None, str | None]]:
        """Stacks whose layers are numbered by counting, as a UNet's are: gaps change a LoRA's count."""
        return {
            (at.component, at.stack)
            for at, weight in self.ours.items()
            if at.layer is not None and str(at.layer) not in _NUMBER.findall(weight.key)
        }

    @cached_property
    def _components(self) -> dict[str, str | None]:
        return {weight.key: at.component for at, weight in self.ours.items()}

    @cached_property
    def _endings(self) -> dict[tuple[str, ...], list[tuple[str, bool]]]:
        """The base's keys by each ending of their names, and whether that is the whole name."""
        endings = defaultdict(list)
        for key in self.base.tensors:
            parts = self._parts(self.base.names.get(key, key))
            for start in range(max(len(parts) - 1, 1)):
                endings[parts[start:]].append((key, start == 0))
        return endings

    @cached_property
    def _table(self) -> str | None:
        return next((site.table.key for site in self.ours.sites if site.table), None)

    @cached_property
    def _head_is_absent(self) -> bool:
        """The file has the token table alone, which is also the model's head."""
        heads = {site.unembedding.key for site in self.ours.sites if site.unembedding}
        return heads <= {self._table} and len(self._twins(self._table or "")) == 1

    def _twins(self, key: str) -> set[str]:
        original = self.ours.tied.get(key, key)
        return {original, *(alias for alias, to in self.ours.tied.items() if to == original)}
