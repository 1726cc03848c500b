"""Run one or two models on data."""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Literal, Unpack, get_args

from terrain.algebra.devices import pick_device
from terrain.aliases import Json
from terrain.api.bases import load_together
from terrain.api.comparing import named_apart
from terrain.api.jobs import Job, Kinds, run_jobs, stored_unless_in_memory
from terrain.api.keywords import Keywords, ModelLike
from terrain.api.options import Options
from terrain.errors import TerrainError, unknown
from terrain.files import digest
from terrain.measure import scopes_of
from terrain.model.loading import Model
from terrain.probing.samples import DataFiles, Sample, Samples, read_samples
from terrain.results.result import Result
from terrain.results.store import Slot
from terrain.run.choice import Choices
from terrain.run.rows import Rows
from terrain.run.scheduling import Pool
from terrain.run.tasks import Task
from terrain.sources.source import stamp

Place = str | os.PathLike[str]
Data = Place | Samples | Iterable[object]
Pooling = Literal["auto", "mean", "first", "last"]
Precision = Literal["float32", "bfloat16"]
_NOT_FOR_PROBES = {"only", "layers", "view", "heads", "precision", "stream", "workers", "memory", "scheduler"}
_INPUT_FILES = ("*token*", "*vocab*", "merges*", "*.model", "*processor*")


def probe(
    model: ModelLike,
    other: ModelLike | None = None,
    *,
    data: Data,
    other_data: Data | None = None,
    images: Place | None = None,
    split: Place | None = None,
    samples: int | None = None,
    ablate: bool = False,
    pool: Pooling = "auto",
    dtype: Precision = "float32",
    max_tokens: int = 512,
    name: str | None = None,
    **options: Unpack[Keywords],
) -> Result:
    """Run a model on data and measure its activations; with `other`, find where the two agree.

    Args:
        model, other: A preset, Hub id, path or `torch.nn.Module`. A module runs where it is.
        data: A text file, a table or a folder of pictures; texts; `Samples`; or any iterable of batches, each
            a tensor, a dict of the model's arguments or a tuple of them.
        other_data: The second model's, if it needs its own. Samples are paired by their order.
        images: The folder of the pictures that a caption table names.
        split: A file that lists the pictures to use.
        samples: Use this many, drawn at random. Not for batches.
        ablate: Also measure the effect of dropping each layer.
        pool: How a sample's tokens become one row. "auto" takes the class token, or else the mean.
        dtype: That of the matrix products.
        max_tokens: Longer texts are cut.
        name: What to call the first model.
        options: `metrics`, `settings`, `seed`, `device`, `out`, `force`, and those that name a model.

    Returns:
        A result. One of a module or of batches is stored only if `out` is given.

    Example:
        >>> result = terrain.probe("bert-large", "dinov2-large", data="captions.csv", images="photos")
        >>> terrain.summary(result)["agreement"]["verdict"]
        'beyond chance'
    """
    if refused := options.keys() & _NOT_FOR_PROBES:
        raise TerrainError(f"probe takes no {min(refused)}")
    for what, value, known in (("pooling", pool, get_args(Pooling)), ("dtype", dtype, get_args(Precision))):
        if value not in known:
            raise unknown(what, str(value), known)
    if max_tokens < 4 or (samples is not None and samples < 1):
        raise TerrainError("max_tokens has to be at least 4, and samples at least 1")
    if other is None and other_data is not None:
        raise TerrainError("other_data is for a second model; name one, or the same one again")
    run = _InThisThread.of(probe, options)
    metrics = _metrics(run, ablate)
    # One loader for both is read once: if it shuffles, each model would get another order.
    sources = [data] if other_data is None or other_data is data else [data, other_data]
    read = [_read(each, images, split) for each in sources]
    # Before the draw, which would leave as many of each, and none of them paired.
    counts = {len(content.items) for _, content in read if isinstance(content, Samples)}
    if len(counts) > 1 and any(choice.metric.on == "layer_pairs" for choice in metrics):
        raise TerrainError(
            f"the two models' data must pair up, and has {min(counts)} and {max(counts)} samples"
        )
    opened = [_drawn(*each, samples, run.seed) for each in read]

    from terrain.probing.subjects import Method, Subject
    from terrain.probing.task import ProbeTask

    given = [model] if other is None else [model, other]
    models = load_together(run, given)
    models[0] = replace(models[0], name=name) if name else models[0]
    if other_data is None and other is not None and (other is model or models[0].origin == models[1].origin):
        given, models = given[:1], models[:1]
    models = named_apart(models)
    feeds = [content for content, _ in opened]
    if len(models) > len(feeds):
        feeds = [list(feeds[0]) if isinstance(feeds[0], Iterator) else feeds[0]] * 2
    subjects = [Subject.of(*parts, run.adapter) for parts in zip(models, given, feeds, strict=True)]
    method = Method(pool, dtype, max_tokens)
    record = {
        "command": "probe",
        "seed": run.seed,
        "data": [about for _, about in opened],
        "method": asdict(method) | {"input_files": digest([_input_files(each) for each in models])},
    }
    title = f"{' and '.join(each.name for each in models)} on {opened[0][1]['name']}"
    job = _ProbeJob("probe", models, record, lambda kinds: {"title": title, "fed": [s.fed for s in subjects]})

    def plan(ids: Collection[str], chosen: Choices, kinds: Kinds) -> list[Task]:
        return [ProbeTask(chosen, run.seed, job.id, subjects, method)]

    if "out" not in options and not all(isinstance(feed, Samples) for feed in feeds):
        run = replace(run, out=None)
    return run_jobs([job], metrics, plan, stored_unless_in_memory(run, options, models), "")[0]


class _InThisThread(Options):
    """torch spreads one forward pass over the cores itself, and an interrupt has to reach the model's hooks."""

    def pool(self, portable: Sequence[Task] = ()) -> AbstractContextManager[Pool]:
        def submit(task: Task, device: str) -> Future[Rows]:
            done: Future[Rows] = Future()
            done.set_result(task.run(device))
            return done

        return nullcontext(Pool(submit, [pick_device(self.device)], float("inf")))


class _ProbeJob(Job):
    def slot(self, out: Path) -> Slot:
        """Named after the data too."""
        slot = super().slot(out)
        return replace(slot, names=[*slot.names, f"on-{Path(self.record['data'][0]['name']).stem}"])


def _metrics(run: Options, ablate: bool) -> Choices:
    """Those on "ablation" cost a pass for each layer, so they run only when asked for."""
    scopes = scopes_of("probe")
    chosen = {choice.name: choice for choice in run.choose_metrics(scopes, "probe")}
    if run.metrics is None:
        return [choice for choice in chosen.values() if ablate or choice.metric.on != "ablation"]
    if ablate:
        added = Options().choose_metrics(["ablation"], "probe")
        chosen = {choice.name: choice for choice in added} | chosen
    return [chosen[name] for name in sorted(chosen)]


def _read(data: Data, images: Place | None, split: Place | None) -> tuple[str, Samples | Iterable[object]]:
    """The data's name, and its samples or batches."""
    name, content = "samples", data
    if isinstance(content, str | os.PathLike):
        files = DataFiles(Path(content), *(None if path is None else Path(path) for path in (images, split)))
        name, content = files.name, read_samples(files)
    elif images is not None or split is not None:
        raise TerrainError("images and split go with a caption file")
    elif not isinstance(content, Samples):
        content = _texts_or_batches(content)
    return name, content


def _drawn(
    name: str, content: Samples | Iterable[object], most: int | None, seed: int
) -> tuple[Samples | Iterable[object], Json]:
    """Those that are used, and what a result says about them."""
    if isinstance(content, Samples):
        if not content.items:
            raise TerrainError("the data holds no samples")
        content = content.drawn(most, seed)
        return content, {"name": name, **content.record()}
    if most is not None:
        raise TerrainError("samples cannot be drawn from batches; pass fewer of them")
    return content, {"name": "batches", "fingerprint": uuid.uuid4().hex}  # which are never known again


def _texts_or_batches(data: Iterable[object]) -> Samples | Iterable[object]:
    if hasattr(data, "keys") or hasattr(data, "shape") or not isinstance(data, Iterable):
        raise TerrainError(
            f"data is a {type(data).__name__}, and not a series of batches; put one batch in a list"
        )
    rest = iter(data)
    first = next(rest, None)
    if first is None or isinstance(first, str):
        items = []
        for place, text in enumerate(chain([] if first is None else [first], rest)):
            if not isinstance(text, str):
                raise TerrainError(f"item {place} of the texts is {text!r:.40}, and not a text")
            if text.strip():
                items.append(Sample(text))
        return Samples(items)
    return data if isinstance(data, list | tuple) else chain([first], rest)


def _input_files(model: Model) -> list[object]:
    """A local tokenizer can change while the weights stay."""
    if model.source is None or model.source.repo:
        return []
    found = {path for pattern in _INPUT_FILES for path in model.source.folder.glob(pattern)}
    return [(path.name, stamp(path)) for path in sorted(found)]
