"""From what the user names to the results to show."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from pathlib import Path

import terrain
from terrain import Result, TerrainError

Given = Result | str | os.PathLike[str]
Tell = Callable[[str], None]
STORE = Path("profiles")


def gather(given: Sequence[Given], on_skip: Tell) -> dict[str, Result]:
    """The results, each once, under labels that differ. Profiles come before comparisons."""
    if not given and not STORE.is_dir():
        raise TerrainError(f"there is no folder {STORE}/ here; run `terrain profile MODEL`, or name a result")
    unique = {
        result.path.resolve() if result.path else id(result): result
        for item in given or [STORE]
        for result in _resolve(item, on_skip)
    }
    results = sorted(unique.values(), key=lambda result: result.is_comparison)
    names = Counter(result.name for result in results)
    labelled: dict[str, Result] = {}
    for number, result in enumerate(results, 1):
        label = result.name
        if names[label] > 1:
            label += f" ({result.path.parent.name}/{result.path.name})" if result.path else f" ({number})"
        labelled[f"{label} ({number})" if label in labelled else label] = result
    return labelled


def _resolve(item: Given, on_skip: Tell) -> list[Result]:
    if isinstance(item, Result):
        return [_checked(item)]
    text = os.fspath(item)
    if not text:
        raise TerrainError("the result's name is empty")
    path = Path(os.path.expanduser(text))
    if path.is_file() or (path.suffix == ".parquet" and not path.is_dir() and len(path.parts) > 1):
        return [_checked(terrain.read(path))]
    if path.is_dir() and (found := _in_folder(path, on_skip)):
        return found
    if (stored := STORE / f"{text.removesuffix('.parquet')}.parquet").is_file():
        return [_checked(terrain.read(stored))]
    return _by_model(text, path)


def _checked(result: Result) -> Result:
    if result.metadata.get("command") not in ("profile", "compare"):
        raise TerrainError(f"{result.path or 'the result'} is neither a profile nor a comparison")
    return result


def _in_folder(folder: Path, on_skip: Tell) -> list[Result]:
    results = []
    for file in sorted(folder.glob("*.parquet"), key=lambda file: file.stem):
        try:
            results.append(_checked(terrain.read(file)))
        except TerrainError as error:
            on_skip(f"Left out: {error}")
    return results


def _by_model(text: str, path: Path) -> list[Result]:
    """Stored profiles of the model that was named as `terrain profile` takes it: by Hub id or folder."""
    stored = _in_folder(STORE, lambda message: None)

    def matches(result: Result) -> bool:
        model = result.metadata["models"][0]
        named = text == model["repo"] or Path(model["origin"]).parent == path.resolve()
        return text == result.name or (named and not result.is_comparison)

    if found := [result for result in stored if matches(result)]:
        return found
    if path.is_dir():
        raise TerrainError(f"{text} holds no profile or comparison; `terrain profile MODEL` makes one")
    near = get_close_matches(text, [result.path.stem for result in stored if result.path])
    advice = f"Did you mean {' or '.join(near)}?" if near else "`terrain profile MODEL` makes one."
    raise TerrainError(f"{text} is not a file, a folder or a result in {STORE}/. {advice}")
