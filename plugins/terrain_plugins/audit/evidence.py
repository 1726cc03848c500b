"""The stored results that can speak to a claim, found by where their weights came from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
import pandas

import terrain
from terrain import Config, Result, Statistic, TerrainError

from .claims import BATTERY, VERSUS, Measure, Model, Where

RECIPE = "paper"
ENCODERS = {"text": "bert-large", "vision": "dinov2-large"}  # the paper's
BATTERY_COLUMNS = {"experiment", "variant", "protocol", "training_pairs", "pool"}


@dataclass
class Stored:
    """A profile, a comparison or a probe."""

    result: Result

    @cached_property
    def frame(self) -> pandas.DataFrame:
        frame = Result(self.result.table.drop_columns("values")).frame()
        return frame[frame["head"].isna() & frame["value"].notna() & frame["chance"].notna()]

    def covers(self, measure: Measure) -> bool:
        """A result made with `--only` or `--metrics` serves the claims whose rows it has in full."""
        metric, kinds = measure.statistic.partition(".")[0], measure.where["kind"]
        needed, only = {kinds} if isinstance(kinds, str) else set(kinds), self.result.only(metric)
        return (
            metric in self.result.metadata["metrics"]
            and not any(m.get("layers") or m.get("view") == "folded" for m in self.result.metadata["models"])
            and f"metric {metric}" not in self.result.failures
            and (not only or needed <= set(only))
        )

    @property
    def data(self) -> str | None:
        """For a probe, what it ran on."""
        if not (about := self.result.metadata.get("data")) or self.result.metadata.get("command") != "probe":
            return None
        return f"The data is {self.result.metadata['fed'][0]['samples']:,} samples of {about[0]['name']}."

    def rows(self, statistic: str, where: Where) -> pandas.DataFrame:
        metric, _, name = statistic.partition(".")
        return select(self.frame, {"metric": metric, "statistic": name, **where})


class Battery(Stored):
    """The fusion battery's runs of the paper's recipe, under its protocol unless a claim names another."""

    @cached_property
    def frame(self) -> pandas.DataFrame:
        frame = select(self.result.frame(), {"model": RECIPE}).dropna(subset=["value", "chance"])
        run = ["experiment", "variant", "metric", "statistic"]
        control = select(frame, {"protocol": "mismatched_control"}).set_index(run)["value"]
        frame = frame.join(control.rename("control"), on=run)
        recall = frame["statistic"].str.fullmatch(r"r\d+")
        # Both outputs have seen both inputs, so what a wrong image scores is this protocol's chance level.
        frame["chance"] = frame["chance"].mask(recall & (frame["protocol"] == "true_pairs"), frame["control"])
        spread = np.sqrt((frame["chance"] * (1 - frame["chance"]) / frame["pool"]).where(recall, 0))
        frame["beyond"] = list(
            map(Statistic("").beyond, frame["value"], frame["chance"], spread, strict=True)
        )
        return frame.dropna(subset=["chance"])

    def covers(self, measure: Measure) -> bool:
        return True

    def rows(self, statistic: str, where: Where) -> pandas.DataFrame:
        return super().rows(statistic, {"protocol": "true_pairs", **where})

    @cached_property
    def has_papers_encoders(self) -> bool:
        return all(name in str(self.result.metadata.get(side)).lower() for side, name in ENCODERS.items())

    @cached_property
    def subject(self) -> str:
        """What it was measured on, which is seldom what the paper used."""
        about = self.result.metadata
        text, vision = (str(about.get(side, "unknown")).partition("@")[0] for side in ("text", "vision"))
        return f"{about.get('data', 'unknown data')} with {text} and {vision}"

    @cached_property
    def setting(self) -> str:
        about, words = self.result.metadata, f"Measured on {self.subject}"
        if len(pools := self.rows("text_to_image.r1", {"experiment": "seeds"})):
            pairs, pool = pools[["training_pairs", "pool"]].max()
            words += f" ({pairs:,.0f} training pairs, a pool of {pool:,.0f})"
        if second := about.get("second_set"):
            words += f"; the second set is {', '.join(second)}"
        if (done := about.get("runs_done")) != (planned := about.get("runs_planned")):
            words += f"; only {done} of {planned} runs are done"
        return words + ". The paper used COCO, then Flickr30k, with BERT-large and DINOv2-large."


def select(frame: pandas.DataFrame, where: Where) -> pandas.DataFrame:
    for column, wanted in where.items():
        if isinstance(wanted, dict):
            keep = frame[column].between(wanted.get("least", -np.inf), wanted.get("most", np.inf))
        else:
            keep = frame[column].isin(wanted if isinstance(wanted, list) else [wanted])
        frame = frame[keep]
    return frame


class Evidence:
    """What a folder of results and the battery's file hold, by subject."""

    def __init__(self, models: Mapping[str, Model], profiles: Path, battery: Path) -> None:
        self.left_out: list[str] = []
        self._stored: dict[frozenset[str], list[Stored]] = defaultdict(list)
        for result in self._read(profiles):
            names = [identify(record, models) for record in result.metadata["models"][:2]]
            # Stacks that were paired by hand, or one model against itself, are not the paper's comparisons.
            found = frozenset(filter(None, names))
            if len(found) == len(names) and not result.metadata.get("stacks"):
                self._stored[found].append(Stored(result))
        if battery.exists():
            result = terrain.read(battery)
            if BATTERY_COLUMNS - set(result.table.column_names):
                raise TerrainError(f"{battery} was not written by `terrain fusion battery`")
            self._stored[frozenset([BATTERY])].append(Battery(result))

    def _read(self, folder: Path) -> Iterator[Result]:
        """The folder's profiles, comparisons and probes, the newest first."""
        files = sorted(filter(Path.is_file, folder.glob("*.parquet")))
        for file in sorted(files, key=lambda file: -file.stat().st_mtime):
            try:
                result = terrain.read(file)
            except TerrainError as error:
                self.left_out.append(str(error))
                continue
            if result.metadata.get("command") in ("profile", "compare", "probe"):
                yield result

    def find(self, subject: str, measure: Measure) -> Stored | None:
        candidates = self._stored[frozenset(subject.split(VERSUS))]
        return next((stored for stored in candidates if stored.covers(measure)), None)


def identify(record: Config, models: Mapping[str, Model]) -> str | None:
    """Which of the paper's models a result's record describes. Its name proves nothing, and is not read."""
    if not (repo := record["repo"]) or record["update"]:
        return None
    inside, _, component = record["origin"].removeprefix(f"{repo}/").removesuffix(" untrained").partition("#")
    file, _, revision = inside.partition("@")
    folder = "/".join(PurePosixPath(file).parts[:-1])
    if revision not in ("", "main") or component not in ("", folder):
        return None
    for model in models.values():
        if (repo.lower(), folder) in model.places and model.untrained == record["untrained"]:
            return model.name
    return None
