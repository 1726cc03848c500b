"""What a probe shows: agreement, neurons that never fire, massive activations, and layers to drop."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from terrain import Conclusions, Json, Result, Row, format_number, format_percent, grouped, reading
from terrain_plugins.readings.agreement import Agreement, agreement, pair_metrics, sentences

SHOWN = 5
# What ranks the layers, with the best evidence first.
RANKINGS = {
    "ablation.loss_increase": "the loss that dropping each adds",
    "ablation.output_change": "how much dropping each changes the output",
    "influence.turn": "how little they turn the stream",
}


class Stack(NamedTuple):
    model: str | None
    component: str | None
    stack: str | None
    convolutional: bool


def stack_of(row: Row) -> Stack:
    return Stack(row.model, row.component, row.stack, row.kind == "conv")


def stack_name(result: Result, stack: Stack) -> str:
    """The model is named only where there are two."""
    model = stack.model if len(result.metadata["models"]) > 1 else None
    parts = (model, stack.component, stack.stack, "convolutions" if stack.convolutional else None)
    return " ".join(filter(None, parts)) or str(stack.model)


@dataclass(frozen=True)
class DeadPlace:
    tensor: str | None
    layer: int | None
    indices: list[int]


@dataclass(frozen=True)
class DeadNeurons:
    stack: Stack
    count: int
    neurons: int
    tokens: int
    excluded_rate: float
    places: list[DeadPlace]

    def __str__(self) -> str:
        if not self.count:
            return f"all {self.neurons:,} neurons fire on these {self.tokens:,} tokens."
        most = max(self.places, key=lambda place: len(place.indices))
        return (
            f"{self.count:,} of {self.neurons:,} neurons never fire on {self.tokens:,} tokens, so each fires "
            f"on under {format_percent(self.excluded_rate)} of such data. Layer {most.layer} has the most: "
            f"neuron{'s' * (len(most.indices) > 1)} {_some(most.indices)}."
        )


@dataclass(frozen=True)
class Peak:
    value: float | None
    ratio: float | None
    layer: int | None
    dimension: int
    position: int


@dataclass(frozen=True)
class MassiveActivations:
    stack: Stack
    dimensions: list[int]
    layers: list[int | None]
    largest: Peak

    def __str__(self) -> str:
        top, layers = self.largest, len(self.layers)
        return (
            f"massive activations at {_noun('dimension', len(self.dimensions))} {_some(self.dimensions)}, "
            f"in {layers} {_noun('layer', layers)}. The largest is {top.value:,.0f}, or "
            f"{top.ratio:,.0f} times the median, on token {top.position} in layer {top.layer}."
        )


@dataclass(frozen=True)
class Candidate:
    layer: int | None
    value: float | None

    def __str__(self) -> str:
        return f"{self.layer} ({format_number(self.value)})"


@dataclass(frozen=True)
class DropCandidates:
    stack: Stack
    by: str
    layers: list[Candidate]

    def __str__(self) -> str:
        safest = self.layers[: min(SHOWN, len(self.layers) // 2)]
        sentence = f"the layers to drop first, by {RANKINGS[self.by]}: {', '.join(map(str, safest))}."
        if self.by.startswith("ablation."):
            sentence += f" The output depends most on layer {self.layers[-1]}."
        return sentence


@dataclass(frozen=True)
class Unmeasured:
    model: str | None
    metrics: list[str]
    places: int | None
    reason: str | None

    def __str__(self) -> str:
        where = f"{self.places} {_noun('place', self.places)} of {self.model}" if self.places else self.model
        return f"Not measured in {where} ({', '.join(self.metrics)}): {self.reason}."


OfStack = DeadNeurons | MassiveActivations | DropCandidates


@reading
def activations(result: Result) -> Conclusions | None:
    """The answers of a probe."""
    if result.metadata.get("command") != "probe":
        return None
    found, unmeasured = agreement(result), list(_unmeasured(result))
    dead, massive, droppable = [*_dead_neurons(result)], [*_massive(result)], [*_drop_candidates(result)]
    notable: list[OfStack] = [*dead, *(facts for facts in massive if facts.dimensions), *droppable]
    own = [f"{stack_name(result, facts.stack)}: {facts}" for facts in notable]
    pairs = sentences(result, found) if found else []
    # That a model's neighbouring layers are alike is no news.
    remarks = pairs + own if len(result.metadata["models"]) > 1 else own + pairs[:1]
    remarks += (str(gap) for gap in unmeasured if not _is_told(result, gap, found))
    data = {
        "agreement": asdict(found) if found else None,
        "dead_neurons": _as_json(dead),
        "massive_activations": _as_json(massive),
        "drop_candidates": _as_json(droppable),
        "unmeasured": [asdict(gap) for gap in unmeasured],
    }
    return Conclusions([*remarks, *_say_data(result)], data=data)


def _as_json(stacks: Iterable[OfStack]) -> list[Json]:
    return [asdict(facts) | facts.stack._asdict() for facts in stacks]


def _is_told(result: Result, gap: Unmeasured, found: Agreement | None) -> bool:
    """Whether the sentence on agreement has said as much: that no layers could be compared, and why."""
    return found is not None and found.reason == gap.reason and {*gap.metrics} <= {*pair_metrics(result)}


def _by_stack(result: Result, metric: str, statistic: str) -> dict[Stack, list[Row]]:
    return grouped((row for row in result.rows(metric, statistic) if row.value is not None), stack_of)


def _dead_neurons(result: Result) -> Iterator[DeadNeurons]:
    excluded = _by_stack(result, "firing", "excluded_rate")
    for stack, rows in _by_stack(result, "firing", "never").items():
        places = [
            DeadPlace(row.tensor, row.layer, [*map(int, result.values(row))]) for row in rows if row.value
        ]
        yield DeadNeurons(
            stack,
            count=sum(len(place.indices) for place in places),
            neurons=sum(result.shape(row)[1] for row in rows),
            tokens=min(result.shape(row)[0] for row in rows),
            excluded_rate=max(row.value or 0 for row in excluded[stack]),
            places=places,
        )


def _massive(result: Result) -> Iterator[MassiveActivations]:
    largest, ratios = (_by_stack(result, "massive", name) for name in ("largest", "ratio"))
    for stack, rows in _by_stack(result, "massive", "dimensions").items():
        found = [row for row in rows if row.value]
        layers = {row.layer for row in found or rows}
        top = max((row for row in largest[stack] if row.layer in layers), key=lambda row: row.value or 0)
        dimension, position = map(int, result.values(top))
        ratio = next(row.value for row in ratios[stack] if row.layer == top.layer)
        top_first = sorted(found, key=lambda row: row.layer != top.layer)
        yield MassiveActivations(
            stack,
            dimensions=list(dict.fromkeys(int(n) for row in top_first for n in result.values(row))),
            layers=[row.layer for row in found],
            largest=Peak(top.value, ratio, top.layer, dimension, position),
        )


def _drop_candidates(result: Result) -> Iterator[DropCandidates]:
    done = set()
    for ranking in RANKINGS:
        for stack, rows in _by_stack(result, *ranking.split(".")).items():
            if stack not in done and len(rows) > 1:
                done.add(stack)
                ranked = sorted(rows, key=lambda row: row.value or 0)
                yield DropCandidates(stack, ranking, [Candidate(row.layer, row.value) for row in ranked])


def _unmeasured(result: Result) -> Iterator[Unmeasured]:
    """Each metric's first statistic stands for it."""
    firsts: dict[str, str] = {}
    for metric, statistic in result.statistics:
        firsts.setdefault(metric, statistic)
    nulls = [(metric, row) for metric in sorted(firsts) for row in result.rows(metric, firsts[metric])]
    nulls = [(metric, row) for metric, row in nulls if row.value is None and row.note]
    for model, reason in dict.fromkeys((row.model, row.note) for _, row in nulls):
        own = [(metric, row) for metric, row in nulls if (row.model, row.note) == (model, reason)]
        metrics, places = sorted({metric for metric, _ in own}), {row.address for _, row in own}
        yield Unmeasured(model, metrics, len(places), reason)
    if "firing" in firsts and "metric firing" not in result.failures:
        tapped = {row.model for row in result.rows("firing", "never")}
        for about in result.metadata["models"]:
            if about["name"] not in tapped:
                yield Unmeasured(about["name"], ["firing"], None, "no adapter says where its neurons are")


def _say_data(result: Result) -> Iterator[str]:
    fed = result.metadata["fed"]
    for about in result.metadata["data"]:
        if "samples" in about:
            pictures = "pictures with their first captions" if about["texts"] else "pictures"
            what = pictures if about["pictures"] else "texts"
            part = f", chosen by {about['part']}" if about["part"] else ""
            yield f"Data: {about['samples']:,} {what} of {about['name']}{part}."
        if about.get("skipped"):
            name, reason = next(iter(about["skipped"].items()))
            yield f"Skipped {about['skipped_count']:,} of its pictures, such as {name} ({reason})."
    for model in fed:
        if model["cut"]:
            yield f"{model['cut']:,} texts were cut for {model['model']}; see --max-tokens."
    if result.metadata["method"]["dtype"] != "float32":
        yield f"The matrix products were in {result.metadata['method']['dtype']}."


def _noun(word: str, count: int) -> str:
    return word if count == 1 else f"{word}s"


def _some(numbers: Iterable[int]) -> str:
    listed = [*map(str, numbers)]
    return ", ".join(listed[:SHOWN]) + (f" and {len(listed) - SHOWN:,} more" if len(listed) > SHOWN else "")
