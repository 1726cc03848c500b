"""Made-up inputs for one layer or one attention, for where the whole model does not run or does not reach it."""

import re
from collections.abc import Iterator
from itertools import islice, product

import torch

from terrain.signatures import parameters_of

_SIDE, _CONTEXT, _MOST_TRIES = 4, 12, 48
_TOKENS = _SIDE**2
_SECOND = re.compile(
    r"encoder_hidden_states?|key_value_states|cross_attention_states|context|kv|keys?|values?|memory"
)
_CROSS = re.compile(r"cross|attn2|encoder_attn|enc_?dec|_to_", re.IGNORECASE)
_TIME = re.compile(r"t?emb\w*|time\w*|adaln_input|vec|conditioning")


def part_inputs(module: torch.nn.Module, name: str, alone: bool) -> Iterator[dict[str, object]]:
    """Sets of arguments to try, the likeliest first. `alone` says that the module is itself an attention.

    A layer is always offered a second sequence, and so decides for itself which attention reads it.
    """
    parameters = [p for p in parameters_of(module.forward).values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    matrices = {key: p for key, p in module.named_parameters() if p.ndim > 1 and key.endswith("weight")}
    if not parameters or not matrices:
        return
    queries = (p for key, p in matrices.items() if re.search(r"(\b|_)(q|query|qkv)(\b|_)", key))
    width = next(queries, next(iter(matrices.values()))).shape[1]
    widths = list(dict.fromkeys([width, *(p.shape[1] for p in matrices.values())]))[:4]
    two_sequences = not alone or _reads_two(module, name)
    options = {parameters[0].name: _streams(width)}
    for parameter in parameters[1:]:
        needed = parameter.default is parameter.empty
        if _SECOND.fullmatch(parameter.name) and two_sequences:
            options[parameter.name] = [_noise(1, _CONTEXT, size) for size in widths]
        elif _SECOND.fullmatch(parameter.name) and needed:
            options[parameter.name] = [None, options[parameters[0].name][0]]
        elif _TIME.fullmatch(parameter.name):
            options[parameter.name] = [_noise(1, size) for size in (*widths, 6 * width)]
            options[parameter.name] += [_noise(1, 6, width), _noise(1, 1, 6 * width), _noise(1, 1, width)]
        elif parameter.name == "position_embeddings":
            options[parameter.name] = [*_rotations(module), None, torch.zeros(1, _TOKENS, width)]
        elif needed or parameter.name == "cu_seqlens":
            options[parameter.name] = _plain(parameter.name)
    # Sorting by the sum of the indices tries every argument's first few options before any one's last.
    choices = sorted(islice(product(*(range(len(values)) for values in options.values())), 20_000), key=sum)
    for choice in choices[:_MOST_TRIES]:
        yield {key: values[index] for (key, values), index in zip(options.items(), choice, strict=True)}


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _reads_two(attention: torch.nn.Module, name: str) -> bool:
    joint = getattr(attention, "add_k_proj", None) is not None
    flagged = getattr(attention, "is_cross_attention", False)
    return bool(joint or flagged or _CROSS.search(f"{name.rpartition('.')[2]} {type(attention).__name__}"))


def _streams(width: int) -> list[object]:
    """A batch of tokens, packed tokens, and a picture or a film with its channels last or first."""
    shapes = [(1, _TOKENS, width), (_TOKENS, width), (1, _SIDE, _SIDE, width), (1, width, _SIDE, _SIDE)]
    return [_noise(*shape) for shape in (*shapes, (1, width, 1, _SIDE, _SIDE))]


def _rotations(module: torch.nn.Module) -> list[object]:
    """The cosines and sines of angles that are all zero."""
    sizes = (getattr(part, "head_dim", None) for part in module.modules())
    size = next((size for size in sizes if type(size) is int), 2)
    shapes = [(1, _TOKENS, size), (_TOKENS, size), (1, _TOKENS, size // 2)]
    return [(torch.ones(shape), torch.zeros(shape)) for shape in shapes]


def _plain(name: str) -> list[object]:
    if name == "cu_seqlens":
        return [torch.tensor([0, _TOKENS], dtype=torch.int32)]
    if name in ("height", "width"):
        return [_SIDE]
    if name == "position_ids":
        return [torch.zeros(1, _TOKENS, dtype=torch.long)]
    return [None, torch.zeros(1, 1, 1, 1)] if "mask" in name else [None]
