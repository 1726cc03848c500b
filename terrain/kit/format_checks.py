"""The contracts of formats and decoders, tried on a real file."""

import pickle
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from terrain.checkpoint.opening import open_stored, read_with, run_decoders
from terrain.checkpoint.plugins import STAGES, Decoder
from terrain.checkpoint.tensors import Checkpoint, Tensor
from terrain.errors import TerrainError, first_line
from terrain.formatting import first_few
from terrain.kit.outcomes import Answer, failed, not_checked, passed
from terrain.model.adapter import presets
from terrain.registry import Plugin, plugins
from terrain.sources.formats import Format
from terrain.sources.names import resolve
from terrain.sources.ranges import Bytes, File, LocalFile
from terrain.sources.source import Source

FORMAT_CHECKS = ("opens", "rows", "travels", "damage")
DECODER_CHECKS = ("applies", "accounts", "rows", "travels")
Checks = Iterator[tuple[str, Answer]]
_TENSORS = 12  # whose values are read
_MUTATIONS = 60
_HEADER = 2048  # the bytes at each end of a file that are mutated


@dataclass(frozen=True, repr=False)
class _Damaged(File):
    """A file that ends at `length`, with some bytes replaced."""

    sound: File
    length: int
    changes: Mapping[int, int] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        return self.sound.name

    @property
    def size(self) -> int:
        return self.length

    def read(self, offset: int, count: int) -> Bytes:
        if offset < 0 or offset + count > self.length:
            raise self.corrupt("a range lies past its end")
        values = self.sound.read(offset, count)
        for position, byte in self.changes.items():
            if offset <= position < offset + count:
                values[position - offset] = byte
        return values


def check_format(plugin: Plugin[Format], model: object) -> Checks:
    """`model` is the path of one of the format's files."""
    found = plugin.value
    if not isinstance(model, str | Path) or not Path(model).is_file():
        yield from _stopped(FORMAT_CHECKS, not_checked("give one of its files with --model"))
        return
    path = Path(model)
    names = found.gather(path.name, {file.name for file in path.parent.iterdir()}) if found.gather else ()
    files = [LocalFile(path.parent / name) for name in names or [path.name]]
    try:
        if not (found.recognises(files[0]) if found.magic is not None else names):
            raise TerrainError(f"its magic or gather does not take {path.name}")
        if not (checkpoint := read_with(found, files)).tensors:
            raise TerrainError("it finds no tensor")
    except TerrainError as error:
        yield from _stopped(FORMAT_CHECKS, failed(str(error)))
        return
    yield "opens", passed(f"{len(checkpoint.tensors):,} tensors")
    yield "rows", _rows(checkpoint.tensors)
    yield "travels", _travels(plugin, checkpoint.tensors, read_with(found, files).tensors, path.parent)
    yield "damage", _damage(found, files)


def check_decoder(plugin: Plugin[Decoder], model: object) -> Checks:
    """`model` names a checkpoint that has tensors of the decoder's kind."""
    if not isinstance(model, str | Path):
        yield from _stopped(DECODER_CHECKS, not_checked("give a checkpoint in its layout with --model"))
        return
    source = resolve(model, presets())
    try:
        (before, after), (_, again) = _decoded(plugin.value, source), _decoded(plugin.value, source)
    except Exception as error:
        yield from _stopped(DECODER_CHECKS, failed(f"{type(error).__name__}: {first_line(error)}"))
        return
    if after == before:
        yield from _stopped(DECODER_CHECKS, failed("it changes nothing in this checkpoint"))
        return
    made = {key: tensor for key, tensor in after.tensors.items() if tensor is not before.tensors.get(key)}
    yield "applies", passed(f"it makes {len(made):,} weights")
    lost = sorted(before.tensors.keys() - after.tensors.keys() - after.skipped.keys())
    codes = [key for key, tensor in made.items() if tensor.roundoff is None]
    if lost:
        yield "accounts", failed(f"neither kept nor set aside: {first_few(lost)}")
    elif codes:
        yield "accounts", failed(f"{first_few(codes)} would be refused as codes; define `roundoff`")
    else:
        yield "accounts", passed("every stored tensor is kept, joined or set aside")
    yield "rows", _rows(made)
    yield "travels", _travels(plugin, made, again.tensors, source.folder)


def _stopped(checks: Sequence[str], answer: Answer) -> Checks:
    """The first check's answer, which leaves nothing for the others."""
    yield checks[0], answer
    rest = answer if answer.status == "not checked" else not_checked(f"it fails `{checks[0]}`")
    yield from ((name, rest) for name in checks[1:])


def _decoded(own: Decoder, source: Source) -> tuple[Checkpoint, Checkpoint]:
    """A checkpoint as the decoders of earlier stages leave it, and after this one."""
    installed = (plugin.value for plugin in plugins(Decoder).working.values())
    before = open_stored(source)
    run_decoders(
        before, [other for other in installed if STAGES.index(other.stage) < STAGES.index(own.stage)]
    )
    after = replace(
        before, **{name: value.copy() for name, value in vars(before).items() if hasattr(value, "copy")}
    )
    run_decoders(after, [own])
    return before, after


def _sample(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """One of each class, type and number of axes first, and the smallest of those."""
    real = sorted(
        ((key, t) for key, t in tensors.items() if t.roundoff is not None), key=lambda item: -item[1].size
    )
    kinds = {(type(tensor), tensor.dtype, len(tensor.shape)): (key, tensor) for key, tensor in real}
    return list(kinds.values())[:_TENSORS]


def _each(tensors: Mapping[str, Tensor], fault: Callable[[str, Tensor], str | None], success: str) -> Answer:
    if not (sample := _sample(tensors)):
        return not_checked("there is no tensor of real numbers")
    for key, tensor in sample:
        try:
            problem = fault(key, tensor)
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
        if problem:
            return failed(f"{key}: {problem}")
    return passed(success)


def _rows(tensors: Mapping[str, Tensor]) -> Answer:
    def fault(key: str, tensor: Tensor) -> str | None:
        whole = tensor.read()
        if whole.shape != tensor.shape or whole.dtype not in (np.float32, np.float64):
            return f"`read` gives {whole.dtype} {list(whole.shape)}, not floats of shape {list(tensor.shape)}"
        if not tensor.shape:
            return None
        for rows in (slice(0, 1), slice(1, 4), slice(len(whole) // 2, None)):
            part = tensor.read(rows)
            if part.shape != whole[rows].shape or not np.allclose(part, whole[rows], 1e-5, 1e-12, True):
                return f"the rows from {rows.start} on differ from those of the whole"
        return None

    return _each(tensors, fault, "a range of rows reads as in the whole")


def _travels(
    plugin: Plugin[Format] | Plugin[Decoder],
    tensors: Mapping[str, Tensor],
    again: Mapping[str, Tensor],
    folder: Path,
) -> Answer:
    def fault(key: str, tensor: Tensor) -> str | None:
        text = repr(tensor)
        if text != repr(again[key]) or re.search(" at 0x", text) or str(folder.absolute()) in text:
            return "its repr holds a path or an address, so stored results would not be reused"
        # The classes of a draft that was run as a script are in no module, and so cannot be pickled.
        is_script = plugin.package == "draft" and type(tensor).__module__.startswith("<")
        copy = tensor if is_script else pickle.loads(pickle.dumps(tensor))
        same = np.array_equal(copy.read(slice(0, 2)), tensor.read(slice(0, 2)), equal_nan=True)
        return None if same else "a pickled copy reads other values"

    return _each(tensors, fault, "its tensors can be sent to a worker, and have a steady repr")


def _damage(found: Format, files: Sequence[File]) -> Answer:
    """The largest file is cut short, and the first has its header changed."""
    largest = max(files, key=lambda file: file.size)
    try:
        read_with(found, [_Damaged(f, f.size // 2) if f is largest else f for f in files])
        return failed("a file that is cut in half opens; compare the header with `file.size`")
    except TerrainError:
        pass
    first, rng = files[0], random.Random(0)
    for _ in range(_MUTATIONS):
        position = rng.randrange(-min(first.size, _HEADER), min(first.size, _HEADER)) % first.size
        mutant = _Damaged(first, first.size, {position: rng.choice([0, 1, 127, 255])})
        try:
            for _, tensor in _sample(read_with(found, [mutant, *files[1:]]).tensors):
                tensor.read(slice(0, 1))
        except TerrainError:
            continue
        except Exception as error:
            return failed(
                f"with byte {position} changed, `read` raises {type(error).__name__}; check the header"
            )
    return passed(f"a cut file is refused, and {_MUTATIONS} changed ones raise only TerrainError")
