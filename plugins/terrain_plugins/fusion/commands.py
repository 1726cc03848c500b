"""The work behind each subcommand."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click

import terrain
from terrain_plugins.data import splits
from terrain_plugins.data.captions import read_captions
from terrain_plugins.data.files import blaming, digest, file_hash
from terrain_plugins.data.pairs import Example, gather, hold_out, shuffled

from .battery import Battery, plan
from .display import note, show_report, show_skipped
from .encoders import ImageEncoder, TextEncoder
from .evaluation import evaluate
from .features import Extractor, Features
from .recipes import PAPER_RECIPES, RECIPES, fit
from .saving import WEIGHTS, EncoderReference, SavedModel, check_destination
from .search import search
from .store import Store

DEFAULT_HOLDOUT = 0.1


@dataclass(frozen=True)
class Workspace:
    """Where the work runs and where it keeps features."""

    device: str
    cache: Path

    @classmethod
    def open(cls, device: str, cache: Path) -> Workspace:
        with blaming(cache):
            cache.mkdir(parents=True, exist_ok=True)
        return cls(device, cache)

    def extractor(self, text: terrain.Source, vision: terrain.Source) -> Extractor:
        return Extractor(TextEncoder(text, self.device), ImageEncoder(vision, self.device), self.cache)

    def examples(
        self, file: Path, images: Path, part: splits.Part | None, names: Path | None = None
    ) -> tuple[list[Example], bool]:
        """One part of a data set and True, or all of it and False if it has no split."""
        captions = read_captions(file)
        selection = splits.select(captions, file, part, names) if part else None
        if selection:
            captions, origin = selection
            note(f"Taking the {part} images from {origin}")
        examples, skipped = gather(captions, images)
        show_skipped(skipped, self.cache)
        return examples, selection is not None

    def features(self, extractor: Extractor, examples: Sequence[Example]) -> Features:
        features, skipped = extractor.features(examples)
        show_skipped(skipped, self.cache)
        if len(features.images) < 2:
            raise terrain.TerrainError("only one image can be used, and at least 2 are needed")
        return features


def train(
    space: Workspace,
    captions: Path,
    images: Path,
    out: Path,
    *,
    text: str,
    vision: str,
    recipe: str,
    split: Path | None,
    holdout: float | None,
    max_images: int | None,
    seed: int,
) -> None:
    check_destination(out)
    examples, has_split = space.examples(captions, images, "train", split)
    if holdout is None:
        holdout = 0 if has_split else DEFAULT_HOLDOUT
    examples, held_out = hold_out(examples, holdout)
    extractor = space.extractor(terrain.locate(text), terrain.locate(vision))
    examples = shuffled(examples, seed=0)[:max_images]
    features = space.features(extractor, examples + held_out)
    data, unseen = features.subset(examples), features.subset(held_out)
    note(f"Recipe '{recipe}' on {len(data.images):,} images with {len(data.text):,} captions")
    model = fit(RECIPES[recipe], data, extractor.text.shape, extractor.vision.shape, seed)
    references = EncoderReference.to(extractor.text.source), EncoderReference.to(extractor.vision.source)
    record = {"recipe": recipe, "seed": seed, "images": len(data.images), "captions": len(data.text)}
    SavedModel(model, *references, record, frozenset(example.key for example in data.examples)).save(out)
    note(f"Wrote {out} ({sum(weight.numel() for weight in model.parameters()):,} parameters)")
    if len(unseen.images) > 1:
        note(f"On {len(unseen.images):,} images that were held out (--holdout 0 trains on them too):")
        show_report(evaluate(model, unseen))


def score(
    space: Workspace,
    model: Path,
    captions: Path,
    images: Path,
    *,
    split: Path | None,
    text: str | None,
    vision: str | None,
    paper_protocol: bool,
    as_json: bool,
) -> None:
    saved = SavedModel.load(model, space.device)
    examples = _unseen(space.examples(captions, images, "test", split)[0], saved.training_images)
    extractor = space.extractor(saved.text.locate(text), saved.vision.locate(vision))
    report = evaluate(saved.model, space.features(extractor, examples), paper_protocol)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        show_report(report)


def find(
    space: Workspace,
    model: Path,
    folder: Path,
    query: str,
    *,
    text: str | None,
    vision: str | None,
    top: int,
    as_json: bool,
) -> None:
    if not query.strip():
        raise terrain.TerrainError("the query is empty; describe the picture in a few words")
    saved = SavedModel.load(model, space.device)
    if saved.model.joint:
        note("Warning: the 'paper' recipe does not learn to retrieve, so this order is close to random")
    extractor = space.extractor(saved.text.locate(text), saved.vision.locate(vision))
    index = Store(space.cache / f"index-{digest(file_hash(model / WEIGHTS), extractor.vision.key)}")
    hits, skipped = search(saved.model, extractor, index, folder, query)
    show_skipped(skipped, space.cache)
    if as_json:
        click.echo(json.dumps([{"image": str(path), "score": value} for path, value in hits[:top]], indent=2))
    else:
        click.echo("\n".join(f"{value:6.3f}  {terrain.plain(path)}" for path, value in hits[:top]))


def run_battery(
    space: Workspace,
    captions: Path,
    images: Path,
    out: Path,
    *,
    text: str,
    vision: str,
    recipes: Sequence[str],
    split: Path | None,
    test_split: Path | None,
    transfer: Sequence[tuple[Path, Path]],
) -> None:
    with blaming(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    training, has_split = space.examples(captions, images, "train", split)
    if has_split or test_split:
        test = space.examples(captions, images, "test", test_split)[0]
        training = training if has_split else _without(training, {example.key for example in test})
    else:
        training, test = hold_out(training, DEFAULT_HOLDOUT)
    second = {example.key: example for source in transfer for example in space.examples(*source, None)[0]}
    seen = {example.key for example in training}
    sets = training, _unseen(test, seen), _unseen(list(second.values()), seen)
    extractor = space.extractor(terrain.locate(text), terrain.locate(vision))
    train_set, test_set, second_set = (space.features(extractor, examples) for examples in sets)
    battery = Battery(train_set, test_set, second_set, extractor.text.shape, extractor.vision.shape)
    runs = [(name, *run) for name in dict.fromkeys(recipes) for run in plan(PAPER_RECIPES[name]).items()]
    metadata = {
        "text": extractor.text.source.repo or extractor.text.source.name,
        "vision": extractor.vision.source.repo or extractor.vision.source.name,
        "data": captions.name,
        "second_set": [file.name for file, _ in transfer],
        "recipes": {name: asdict(PAPER_RECIPES[name]) for name in recipes},
        "runs_planned": len(runs),
    }
    rows = []
    for number, (name, run, uses) in enumerate(runs, 1):
        note(f"Run {number} of {len(runs)}, {name}: {'; '.join(map(' '.join, uses))}")
        rows += list(battery.rows(name, run, uses))
        terrain.write_results(rows, out, metadata | {"runs_done": number})
    note(f"Wrote {out}")


def _without(examples: Sequence[Example], keys: Collection[str]) -> list[Example]:
    return [example for example in examples if example.key not in keys]


def _unseen(examples: Sequence[Example], training_images: Collection[str]) -> list[Example]:
    unseen = _without(examples, training_images)
    if len(unseen) < 2:
        raise terrain.TerrainError(
            f"a test needs at least 2 images that were not used in training, and has {len(unseen)} of "
            f"{len(examples):,}; give other images, or train with --holdout"
        )
    if len(unseen) < len(examples):
        note(f"Leaving out the training images: {len(examples) - len(unseen):,} of {len(examples):,}")
    return unseen
