"""Which model came from which: the families of a zoo, and what a merge is made of."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import comb
from pathlib import Path
from typing import TypedDict, Unpack, cast

from threadpoolctl import threadpool_limits

from terrain.aliases import Json
from terrain.api.collection import FOLDER, Collection
from terrain.api.keywords import ModelLike
from terrain.api.options import Options
from terrain.errors import TerrainError
from terrain.files import atomic_path, digest
from terrain.kinship.fingerprint import Fingerprint
from terrain.kinship.merges import explain
from terrain.kinship.zoo import Pair, Zoo
from terrain.results import table as tables
from terrain.results.result import Result
from terrain.results.store import DEFAULT_FOLDER, Out, Slot, names_a_file
from terrain.terminal import progress
from terrain.version import __version__

MOST_MODELS = 2000


class LineageKeywords(TypedDict, total=False):
    revision: str | None
    subfolder: str | None
    component: str | None
    adapter: str | os.PathLike[str] | None
    workers: int | None
    memory: float | None
    force: bool


def lineage(
    *models: ModelLike | Sequence[ModelLike],
    parents: Sequence[ModelLike] = (),
    base: ModelLike | None = None,
    out: Out = DEFAULT_FOLDER,
    **options: Unpack[LineageKeywords],
) -> Result:
    """Sort models into families and draw each family's tree, or explain one model as a merge of others.

    Args:
        models: Presets, Hub ids, paths, folders of models, modules or state dicts, or one list of them. A single
            model is placed among those whose fingerprints are stored in `out`; with none, those are the zoo.
        parents: The candidates that the one model may be a merge of.
        base: The model that the candidates were tuned from, for a sum of task vectors or of LoRAs.
        out: The folder for the result and the fingerprints, `FILE.parquet`, or None to store nothing.
        options: `revision`, `subfolder`, `component`, `adapter`, `workers`, `memory` and `force`.

    Returns:
        A result whose `metadata` has `families`, `edges` and `merges`; docs/lineage.md lists the fields.

    Example:
        >>> terrain.lineage("zoo/").metadata["families"]
        [['base', 'tuned', 'tuned-int4'], ['stranger']]
    """
    known = sorted(LineageKeywords.__annotations__)
    if refused := options.keys() - known:
        raise TerrainError(f"lineage takes no {min(refused)}; its options are {', '.join(known)}")
    given = list(models[0]) if len(models) == 1 and isinstance(models[0], list | tuple) else list(models)
    candidates = list(parents) if isinstance(parents, list | tuple) else [cast(ModelLike, parents)]
    if base is not None and not candidates:
        raise TerrainError("--base needs --from, to name the models that were merged")
    home = None if out is None else _home(Path(out))
    collection = Collection(Options(**options), home and home / FOLDER)
    named = list(dict.fromkeys(origin for model in given for origin in collection.add(model)))
    if candidates:
        found, answer = _merge(collection, named, candidates, base)
    else:
        if len(named) < 2 and not collection.unread:
            if len(given) > 1:
                raise TerrainError("these are all one model; name another, or name it once to place it")
            named += collection.add_stored()
        found = list(collection.fingerprints(named).values())
        lasting = all(each.facts["places"] for each in found)
        answer = _families(found, home if lasting else None, bool(options.get("force")))
    metadata = {
        "command": "lineage",
        "title": f"Lineage of {answer['merges'][0]['model'] if candidates else _several(found)}",
        **answer,
        "unread": collection.unread,
        "models": [_record(each) for each in found],
    }
    result = Result(tables.joined([tables.from_lines([*map(json.dumps, _rows(answer))])], metadata))
    # A model in memory has no lasting identity, so its result is stored only where the caller says.
    if out is None or (out == DEFAULT_FOLDER and not all(each.facts["places"] for each in found)):
        return result
    return _stored(result, Path(out), found)


def _home(out: Path) -> Path:
    return out.parent if names_a_file(out) else out


def _families(found: Sequence[Fingerprint], home: Path | None, force: bool) -> Json:
    if not 0 < len(found) <= MOST_MODELS:
        raise TerrainError(
            f"lineage takes from 1 to {MOST_MODELS:,} models or stored fingerprints, and found {len(found):,}"
        )
    cache = home and home / ".terrain" / f"pairs-{__version__}.json"
    known: dict[str, Pair] = {}
    if cache and not force:
        with suppress(OSError, ValueError):
            known = json.loads(cache.read_bytes())
    zoo = Zoo(found, known)
    # The products are small, and threads would spend longer waiting for each other.
    with threadpool_limits(1), progress("pairs", comb(len(found), 2)) as advance:
        answer = zoo.survey(advance)
    if cache and zoo.changed and len(found) > 2:
        with atomic_path(cache) as temporary:
            temporary.write_text(json.dumps(zoo.known))
    if len(found) == 2:
        pair = zoo.pair(*found)
        answer = {"related": pair["related"], "reason": pair["reason"], **answer}
    return answer


def _merge(
    collection: Collection, named: Sequence[str], candidates: Sequence[ModelLike], base: ModelLike | None
) -> tuple[list[Fingerprint], Json]:
    bases = [] if base is None else collection.add(base)
    if len(named) != 1 or len(bases) > 1:
        raise TerrainError(
            "--from explains one model from one base, as in: terrain lineage MERGED --from A B"
        )
    origins = dict.fromkeys(origin for model in candidates for origin in collection.add(model))
    parents = [origin for origin in origins if origin not in (*named, *bases)]
    if not parents or named == bases:
        raise TerrainError("--from and --base take other models than the one to explain, and than each other")
    found = collection.fingerprints([*named, *parents, *bases])
    merged = found[named[0]]
    merge = explain(merged, [found[origin] for origin in parents], found[bases[0]] if bases else None)
    return list(found.values()), {"explained": merge["explained"], "merges": [merge]}


def _several(found: Sequence[Fingerprint]) -> str:
    return " and ".join(each.name for each in found) if len(found) < 3 else f"{len(found)} models"


def _record(model: Fingerprint) -> Json:
    record = {key: value for key, value in model.facts.items() if key != "places"}
    described = len(model.blocks)
    return record | {
        "name": model.name,
        "step": model.step,
        "blocks": [described, described + model.blocks_left_out],
    }


def _rows(answer: Json) -> Iterator[Json]:
    for edge in answer.get("edges", ()):
        both = {"model": edge["child"], "other_model": edge["parent"], "metric": "lineage"}
        yield both | {
            "statistic": "size",
            "value": edge["size"],
            "chance": 2**0.5,
            "note": ", ".join(edge["steps"]),
        }
    for merge in answer["merges"]:
        for part in [merge, *merge["layers"]]:
            place = {key: part.get(key) for key in ("component", "stack", "layer", "kind")}
            for name, value in part["coefficients"].items():
                both = {"model": merge["model"], "other_model": name, "metric": "lineage"}
                yield both | place | {"statistic": "coefficient", "value": value}


def _stored(result: Result, out: Path, found: Sequence[Fingerprint]) -> Result:
    """Each set of models has its own file, so that no later question replaces an answer."""
    merge = result.metadata["merges"][0] if "explained" in result.metadata else None
    tag = digest(sorted(each.key for each in found), merge and [merge["model"], merge["base"]])[:8]
    stem = merge["model"] if merge else _several(found)
    slot = Slot(out, [f"lineage-{stem[:40]}-{tag}"], [each.facts["origin"] for each in found], tag)
    slot.prepare()
    tables.save(result.table, path := slot.path)
    return Result(result.table, path)
