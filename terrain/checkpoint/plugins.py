"""The decorators that make formats and decoders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from terrain.checkpoint.tensors import Checkpoint
from terrain.sources.formats import Format, Gather

Stage = Literal["codes", "weights", "axes", "refusals"]
STAGES: tuple[Stage, ...] = get_args(Stage)
Decode = Callable[[Checkpoint], None]


def file_format(
    *,
    magic: bytes | None = None,
    suffixes: Sequence[str] = (),
    gather: Gather | None = None,
    rank: int = 50,
) -> Callable[[Callable[..., Checkpoint]], Format]:
    """Make a format of a function that is given a `File`, reads its header, and returns a `Checkpoint`.

    Args:
        magic: A regular expression that matches the first 512 bytes of the format's files. Each shard of a
            model is opened by itself.
        suffixes: The suffixes, without the dot, that mark the format's files as weights in a folder.
        gather: For a format whose files only make sense together. Given one file's name and all the names in
            its folder, it returns the names of the whole set, or nothing if the file is not of this format.
            The function is then given all those files, in that order.
        rank: Where a folder holds a model in several formats, the lowest is read. safetensors has 10. Above
            50 is for exports, which are read only where there is nothing else.

    Returns:
        A decorator, whose result is what an entry point of `terrain.formats` names.

    Example:
        @file_format(magic=rb"RAW1", suffixes=["raw"])
        def raw(file):
            shape = struct.unpack("<II", file.read_header(4, 8))
            return Checkpoint({"weight": FileTensor(shape, "float32", file, 12)})
    """
    return lambda function: Format(function, magic, tuple(suffixes), gather, rank)


@dataclass(frozen=True)
class Decoder:
    """See `terrain.decoder`, which makes one."""

    function: Decode
    keys: str
    stage: Stage


def decoder(keys: str = "", *, stage: Stage = "codes") -> Callable[[Decode], Decoder]:
    """Make a decoder of a function that replaces groups of a checkpoint's tensors by the weights they stand for.

    It describes and does not compute: the `read` of the tensors that it makes does that, a range at a time.

    Args:
        keys: A regular expression. The function is called only if it is found in the key of some tensor.
        stage: When it runs. "codes" turns quantised values into real ones; "weights" joins real tensors, such
            as factors or a weight and its mask; "axes" puts the output axis first; "refusals" raises for what
            no decoder took. Within a stage, decoders run in the order of their names.

    Returns:
        A decorator, whose result is what an entry point of `terrain.decoders` names.

    Example:
        @decoder(r"\\.codes$")
        def stepped(checkpoint):
            for match in checkpoint.matching(r"(.*)\\.codes"):
                codes, step = checkpoint.tensors[match[0]], checkpoint.tensors[f"{match[1]}.step"]
                weight = Stepped(codes.shape, "stepped", codes, step)  # a subclass of Tensor
                checkpoint.join(match[0], weight, {f"{match[1]}.step": "scale"}, name=f"{match[1]}.weight")
    """
    if stage not in STAGES:
        raise ValueError(f"stage must be one of {', '.join(STAGES)}")
    return lambda function: Decoder(function, keys, stage)
