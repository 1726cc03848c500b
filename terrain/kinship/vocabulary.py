"""A model's tokens by their text, so that two vocabularies can be laid side by side."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from terrain.errors import TerrainError
from terrain.files import read_json
from terrain.model.loading import Model
from terrain.sources.companions import companions

FILES = ("vocab.txt", "vocab.json", "tokenizer.json")  # the quickest to read first
Vocabulary = Mapping[str, int]

# Nearly every vocabulary has these, so two models choose the same anchors without knowing of each other.
_COMMON = re.compile(" ?[a-z]{1,3}")


def vocabulary(model: Model) -> Vocabulary:
    """Each token's row, with a space before those that start a word. Empty without a readable tokenizer."""
    spaces = (weight.wiring.reads for _, weight in model.layout.items())
    if model.source and any(space and space.kind == "tokens" for space in spaces):
        for path in companions(model.source, FILES):
            try:
                return _spelled(_read(path))
            except (TerrainError, LookupError, TypeError, ValueError, AttributeError, OverflowError):
                continue  # the weights can still be compared by row
    return {}


def anchor_tokens(tokens: Vocabulary, rows: int, slots: int) -> list[tuple[int, int] | None]:
    """For each slot, the hash and row of the token that wins it. Adding or dropping tokens changes few slots."""
    winners: list[tuple[int, int] | None] = [None] * slots
    common = [*filter(_COMMON.fullmatch, tokens)]
    for text in common if len(common) >= 4 * slots else tokens:
        if 0 <= tokens[text] < rows:
            hashed = zlib.crc32(text.encode(errors="replace")) or 1
            entry, slot = (hashed, tokens[text]), hashed % slots
            winners[slot] = min(winners[slot] or entry, entry)
    return winners


def _read(path: Path) -> dict[str, int]:
    if path.suffix == ".txt":
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        return {text: row for row, text in enumerate(lines)}
    content = read_json(path)
    if path.name == "vocab.json":
        return {text: int(row) for text, row in content.items()}
    listed = content["model"]["vocab"]
    if isinstance(listed, list):  # Unigram: [text, score]
        listed = {entry[0]: row for row, entry in enumerate(listed)}
    added = {token["content"]: token["id"] for token in content.get("added_tokens") or ()}
    return {text: int(row) for text, row in (listed | added).items()}


def _spelled(tokens: dict[str, int]) -> dict[str, int]:
    """WordPiece marks the pieces that go on a word; BPE and SentencePiece mark those that start one."""
    if 20 * sum(text.startswith("##") for text in tokens) > len(tokens):
        return {text[2:] if text.startswith("##") else f" {text}": row for text, row in tokens.items()}
    return {f" {text[1:]}" if text[:1] in "Ġ▁" else text: row for text, row in tokens.items()}
