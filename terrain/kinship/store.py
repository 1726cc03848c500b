"""Fingerprints on disk: a safetensors file each, with a JSON document in its header."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as serialised

from terrain.aliases import Json
from terrain.errors import TerrainError, first_line
from terrain.files import atomic_path
from terrain.kinship.anchors import Anchors
from terrain.kinship.corners import Corner
from terrain.kinship.fingerprint import Fingerprint, Frame, Units
from terrain.model.sites import Address

SUFFIX = ".fingerprint"
FORMAT = 1
_PLAIN = ("name", "key", "parameters", "blocks_left_out", "experts", "update", "gap", "run", "step", "facts")
_FRAME = ("members", "descriptions", "labels", "signatures")


def save(fingerprint: Fingerprint, path: Path) -> None:
    corners, blocks = fingerprint.corners, fingerprint.blocks
    parts = [part.ravel() for c in corners.values() for part in (c.values, c.gain) if part is not None]
    arrays = {
        "corners": np.concatenate([np.zeros(1, np.float32), *parts]),
        "units": np.concatenate([np.zeros(1, np.intp), *(block.chosen for block in blocks)]),
    }
    for name, frame in fingerprint.frames.items():
        arrays |= {f"frame.{name}.{part}": getattr(frame, part) for part in _FRAME}
    for name, anchors in fingerprint.table.items():
        arrays |= {f"table.{name}.labels": anchors.labels, f"table.{name}.vectors": anchors.vectors}
    document = {
        "format": FORMAT,
        **{name: getattr(fingerprint, name) for name in _PLAIN},
        "frames": list(fingerprint.frames),
        "table": list(fingerprint.table),
        "blocks": [[block.address, block.count, len(block.chosen)] for block in blocks],
        "corners": [
            [at, c.shape, c.dtype, c.roundoff, c.values.shape, c.energy, c.gain is not None]
            for at, c in corners.items()
        ],
    }
    with atomic_path(path) as temporary:
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        temporary.write_bytes(serialised(contiguous, {"terrain": json.dumps(document)}))


def load(path: Path) -> Fingerprint:
    try:
        with safe_open(path, "np") as file:
            document = json.loads(file.metadata()["terrain"])
            if document["format"] > FORMAT:
                raise TerrainError(
                    f"{path} has format {document['format']}; a newer terrain is needed to read it"
                )
            return _rebuilt(document, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise TerrainError(
            f"{path} is not a fingerprint of terrain's, or is corrupt ({first_line(error)})"
        ) from error


def _rebuilt(document: Json, arrays: dict[str, np.ndarray]) -> Fingerprint:
    values, start, corners = arrays["corners"], 1, {}
    for address, shape, dtype, roundoff, (rows, columns), energy, has_gain in document["corners"]:
        middle = start + rows * columns
        end = middle + columns * has_gain
        sample, gain = values[start:middle].reshape(rows, columns), values[middle:end] if has_gain else None
        corners[Address(*address)], start = Corner(tuple(shape), dtype, roundoff, sample, energy, gain), end
    blocks, start = [], 1
    for address, count, length in document["blocks"]:
        blocks.append(Units(Address(*address), count, arrays["units"][start : start + length]))
        start += length
    return Fingerprint(
        **{name: document[name] for name in _PLAIN},
        blocks=blocks,
        frames={
            name: Frame(*(arrays[f"frame.{name}.{part}"] for part in _FRAME)) for name in document["frames"]
        },
        table={
            n: Anchors(arrays[f"table.{n}.labels"], arrays[f"table.{n}.vectors"]) for n in document["table"]
        },
        corners=corners,
    )
