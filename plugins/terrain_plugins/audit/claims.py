"""The claims, and the models that they are about, as read from the TOML files in `paper/`."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files

import terrain
from terrain import Config, Json

Where = Config  # a column, and a value, a list of values, or bounds `least` and `most`
BATTERY = "battery"
VERSUS = " vs "


@dataclass(frozen=True)
class Model:
    """`argument` is what `terrain profile` takes, and `places` are the repositories and folders that hold it."""

    name: str
    argument: str
    places: tuple[tuple[str, str], ...]
    millions: float
    untrained: bool = False
    stands_in_for: str | None = None


@dataclass(frozen=True)
class Measure:
    """Which rows to take from each subject, and how to make a number of them.

    A subject is a model's name, two joined by " vs ", or "battery".
    """

    on: Sequence[str]
    statistic: str
    where: Where
    reduce: str = "mean"
    along: str = ""
    against: Where = field(default_factory=dict)
    at_least: int = 1
    side: str | None = None


@dataclass(frozen=True)
class Claim:
    """It is reproduced by a value from `low` to `high`: the paper's figure, widened by `tolerance`."""

    id: str
    section: str
    text: str
    paper: str
    low: float
    high: float
    tolerance: float
    measure: Measure
    beside: Mapping[str, Measure]
    any: bool
    note: str


@dataclass(frozen=True)
class Paper:
    models: Mapping[str, Model]
    claims: Sequence[Claim]


def load_paper() -> Paper:
    folder = files(__package__) / "paper"
    names = sorted(file.name for file in folder.iterdir() if file.name.endswith(".toml"))
    data = tomllib.loads("\n".join((folder / name).read_text(encoding="utf-8") for name in names))
    return Paper(_models(data["models"]), [_claim(dict(entry), data["groups"]) for entry in data["claims"]])


def _models(entries: Mapping[str, Config]) -> dict[str, Model]:
    presets, models = terrain.presets(), {}
    for name, entry in entries.items():
        known = entry.get("untrained", name)
        repos = entries[known].get("repos", [])
        places = [(repo.lower(), "") for repo in repos]
        if preset := presets.get(known):
            places.append((preset.repo.lower(), preset.subfolder or ""))
        argument = known if preset or not repos else repos[0]
        models[name] = Model(
            name, argument, tuple(places), entry["millions"], known != name, entry.get("stands_in_for")
        )
    return models


def _claim(entry: Json, groups: Mapping[str, Sequence[str]]) -> Claim:
    def subjects(names: Sequence[str]) -> list[str]:
        return [subject for name in names for subject in groups.get(name, [name])]

    words = [entry.pop(key) for key in ("id", "section", "text")]
    figure = _figure(entry.pop("paper"), entry.pop("tolerance", None))
    others, needs_any, note = entry.pop("beside", []), entry.pop("any", False), entry.pop("note", "")
    measure = Measure(**{**entry, "on": subjects(entry["on"])})
    beside = {}
    for other in others:
        changes = {"reduce": "mean", "side": None, **other, "on": subjects(other.get("on", measure.on))}
        changes["where"] = {**measure.where, **other.get("where", {})}
        label = changes.pop("label")
        beside[label] = replace(measure, **changes)
    return Claim(words[0], words[1], words[2], *figure, measure, beside, needs_any, note)


def _figure(
    paper: str | list[str] | dict[str, str], tolerance: float | None
) -> tuple[str, float, float, float]:
    """Figures are text, so that they keep their digits. One unit of the last is the default tolerance."""
    if isinstance(paper, dict):
        return f"≤ {paper['most']}", -math.inf, float(paper["most"]), 0.0
    ends = [paper] if isinstance(paper, str) else paper
    if tolerance is None:
        tolerance = 10.0 ** -len(ends[0].partition(".")[2])
    return "–".join(ends), float(ends[0]) - tolerance, float(ends[-1]) + tolerance, tolerance
