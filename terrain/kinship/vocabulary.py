"""A model's tokens by their text, so that two vocabularies can be laid side by side."""

import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from threading import Lock

import orjson

from terrain import limits
from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.files import parse_json
from terrain.model.loading import Model
from terrain.sources.companions import companions

FILES = ("vocab.txt", "vocab.json", "tokenizer.json")  # the quickest to read first
Vocabulary = Mapping[str, int]

# Nearly every vocabulary has these, so two models choose the same anchors without knowing of each other.
_LETTERS = "[a-z]{1,3}"
_COMMON = re.compile(f" ?{_LETTERS}")
_PARSING = Lock()  # or two workers would both miss the cache


def vocabulary(model: Model, enough: int | None = None) -> Vocabulary:
    """Each token's row, with a space before those that start a word. Empty without a readable tokenizer.

    If `enough` of the tokens are common, the others are left out, which is much quicker.
    """
    spaces = (weight.wiring.reads for _, weight in model.layout.items())
    if model.source and any(space and space.kind == "tokens" for space in spaces):
        for path in companions(model.source, FILES):
            try:
                limits.check(f"the size of {path}", path.stat().st_size, limits.JSON_BYTES)
                with _PARSING:
                    return _parsed(path.name, path.read_bytes(), enough)
            except TerrainError, LookupError, TypeError, ValueError, AttributeError, OverflowError:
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


@lru_cache(maxsize=2)
def _parsed(name: str, data: bytes, enough: int | None) -> Vocabulary:
    """The models of a family mostly have one tokenizer, and so it is parsed once."""
    return _spelled(_listed(name, data), enough)


def _listed(name: str, data: bytes) -> Json:
    if name == "vocab.txt":
        lines = re.split("\r\n?|\n", data.decode("utf-8-sig").rstrip("\r\n"))
        return {text: row for row, text in enumerate(lines)}
    try:
        content = orjson.loads(data)
    except orjson.JSONDecodeError:  # it is stricter than the libraries that write these files
        content = parse_json(name, len(data), lambda: data)
    if name == "vocab.json":
        return content
    listed = content["model"]["vocab"]
    if isinstance(listed, list):  # Unigram: [text, score]
        listed = {entry[0]: row for row, entry in enumerate(listed)}
    listed.update((token["content"], token["id"]) for token in content.get("added_tokens") or ())
    return listed


def _spelled(tokens: Json, enough: int | None) -> dict[str, int]:
    """WordPiece marks the pieces that go on a word; BPE and SentencePiece mark those that start one."""
    joined = "\0".join(["", *tokens, ""])
    wordpiece = 20 * joined.count("\0##") > len(tokens)
    mark = "(?:##)?" if wordpiece else "[Ġ▁ ]?"
    common = [text for text in re.findall(f"\0({mark}{_LETTERS})(?=\0)", joined) if text in tokens]
    chosen = common if enough and len(common) >= enough else tokens
    if wordpiece:
        return {text[2:] if text.startswith("##") else f" {text}": int(tokens[text]) for text in chosen}
    return {f" {text[1:]}" if text[:1] in "Ġ▁" else text: int(tokens[text]) for text in chosen}
