"""Pair two models' layers by where they came from, and align the weights of those that are related."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from terrain.aliases import Json
from terrain.kinship.alignment import Alignment, align
from terrain.kinship.fingerprint import Fingerprint, fingerprint
from terrain.kinship.members import Couple
from terrain.kinship.relation import Relation
from terrain.kinship.vocabulary import Vocabulary, vocabulary
from terrain.model.loading import Model
from terrain.model.sites import Address, Weight
from terrain.run.fingerprinting import FingerprintTask, take_fingerprints
from terrain.run.pairing import Pairing, pair_in_place, pair_up, tied_weights


@dataclass
class Known:
    """What is worked out once for a model, however many others it meets."""

    model: Model

    @cached_property
    def tokens(self) -> Vocabulary:
        return vocabulary(self.model)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.model, budget=None)

    @cached_property
    def tied(self) -> dict[Address, Weight]:
        return tied_weights(self.model.layout)

    @cached_property
    def weights(self) -> dict[Address, Weight]:
        """The tied ones too: the other model may have a weight of its own in such a place."""
        self.model.require_values()
        return self.tied | dict(self.model.layout.items())


def read_side_by_side(models: Iterable[Known], workers: int | None, memory: float | None) -> None:
    """Take the fingerprints that are still lacking, which would else be taken one after another."""
    tasks = [
        FingerprintTask((), 0, known.model, partial(setattr, known, "fingerprint"), budget=None)
        for known in models
        if "fingerprint" not in vars(known)
    ]
    take_fingerprints(tasks, workers, memory)


@dataclass
class Meeting:
    """Two models. `stacks` pairs those of their stacks whose names differ."""

    a: Known
    b: Known
    stacks: Sequence[tuple[str, str]] = ()
    pairing: Pairing = field(default_factory=Pairing)

    @cached_property
    def relation(self) -> Relation:
        return Relation(self.a.fingerprint, self.b.fingerprint)

    def pair(self) -> Pairing:
        """Fill in `pairing`. A weight that is tied in both models is compared once, under its first name."""
        keys = [{weight.key for weight in side.weights.values()} for side in (self.a, self.b)]
        same_keys = 2 * len(keys[0] & keys[1]) > len(keys[0] | keys[1])
        if same_keys and self.a.model.layout.adapters.keys() != self.b.model.layout.adapters.keys():
            # Damage has kept an adapter from matching one of them, so their addresses have nothing in common.
            pairing = Pairing(pair_in_place(self.a.weights, self.b.weights))
        else:
            pairing = pair_up(self.a.weights, self.b.weights, self.stacks, self.relation.sources)
        pairing.pairs = [(a, b) for a, b in pairing.pairs if a not in self.a.tied or b not in self.b.tied]
        self.pairing = pairing
        return pairing

    @cached_property
    def alignment(self) -> Alignment:
        """Strangers, and low-rank updates, are compared as they are stored."""
        models = self.a.model, self.b.model
        if not self.relation.related or any(model.update for model in models):
            return Alignment()
        couples = [Couple(a, b, self.a.weights[a], self.b.weights[b]) for a, b in self.pairing.pairs]
        return align(
            self.relation, couples, (models[0].layout, models[1].layout), (self.a.tokens, self.b.tokens)
        )

    def record(self) -> Json:
        """For a result's metadata."""
        relation, alignment = self.relation, self.alignment
        return {
            "related": relation.related,
            "reason": relation.reason,
            "evidence": relation.evidence,
            "same_start": relation.same_start,
            "steps": alignment.steps,
            "rounding": {str(address): size for address, size in alignment.rounding.items()},
            "explained": sorted(map(str, alignment.explained)),
        }
