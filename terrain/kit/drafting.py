"""Draft an adapter's source from a checkpoint's repeating tensor names.

Names come from a file that anyone may have written, so they enter the source only through `literal`.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from terrain.aliases import Config
from terrain.checkpoint.tensors import Checkpoint
from terrain.errors import TerrainError
from terrain.kit.shrinking import DEPTH, HEADS, KV_HEADS, WIDTH
from terrain.model.node import is_number
from terrain.model.unclaimed import common_start

Shapes = dict[str, tuple[int, ...]]

_WORDS = {
    "q": r"(to_|w_?|linear_)?(q|query)(_proj|_lin)?",
    "k": r"(to_|w_?|linear_)?(k|key)(_proj|_lin)?",
    "v": r"(to_|w_?|linear_)?(v|value)(_proj|_lin)?",
    "o": r"(to_|w_?|linear_)?(o|out|output)(_proj|_lin)?|(c_)?proj|dense",
    "qkv": r"(to_|w_?)?qkv(_proj)?|query_key_value|c_attn|in_proj(_weight)?|w_pack",
    "gate": r"gate_proj|wi_0|w1",
    "down": r"down_proj|wo|w2|fc2|lin2|c_proj|fc_out|output_dense|dense_4h_to_h|(\w+_)?down",
    "token": r"wte|shared|embed_in|(tok|token|word)_embeddings?|embed_tokens",
    "position": r"wpe|embed_positions|pos_embed|position(al)?_embeddings?",
    "head": r"lm_head|embed_out",
}
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_CROSS = re.compile(r"cross|enc_?dec|encoder_attn|attn2", re.IGNORECASE)


def literal(text: str) -> str:
    """Python source for a string, on one line."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def draft(checkpoint: Checkpoint) -> list[str]:
    """The lines of the adapter's body."""
    stacks: dict[str, Shapes] = defaultdict(dict)
    numbers: dict[str, set[str]] = defaultdict(set)
    outside: Shapes = {}
    for key, tensor in sorted(checkpoint.tensors.items()):
        parts = checkpoint.names.get(key, key).removesuffix(".weight").split(".")
        at = next((index for index, part in enumerate(parts) if is_number(part)), 0)
        if at:
            numbers[".".join(parts[:at])].add(parts[at])
        if len(tensor.shape) < 2 or "|" in key or parts[-1].endswith("bias"):
            continue
        if at:
            stacks[".".join(parts[:at])].setdefault(".".join(parts[at + 1 :]), tensor.shape)
        else:
            outside[".".join(parts)] = tensor.shape
    bodies = {path: list(_layer(dict(shapes))) for path, shapes in stacks.items()}
    bodies = {
        path: lines for path, lines in bodies.items() if any(line.startswith("yield") for line in lines)
    }
    if not bodies:
        raise TerrainError("no numbered layers with attention, an MLP or convolutions; start without --from")
    prefix = min(bodies).partition(".")[0]  # as a task's head adds one
    start = f"{prefix}." if all(path.startswith(f"{prefix}.") for path in bodies) else ""
    lines = [f"body = model[{literal(prefix)}] or model" if start else "body = model"]
    names: list[str] = []
    for path, body in bodies.items():
        names.append(stack := _stack_name(path, checkpoint.config, names))
        sides = Counter(side for shape in stacks[path].values() if len(shape) == 2 for side in shape)
        width = max(sides, key=lambda side: (sides[side], -side), default=None)
        section, keys = _config_keys(checkpoint.config, stack, len(numbers[path]), width)
        lines.append("# CONFIRM: the stack's name (`compare` pairs stacks by it), and the config's keys.")
        arguments = ", ".join([literal(stack), literal(path.removeprefix(start)), *keys])
        lines += [f"for layer in body{section}.layers({arguments}):", *(f"    {line}" for line in body)]
    tables = {}
    for role in ("token", "position", "head"):
        if name := next((name for name in outside if _is(role, name)), ""):
            holder = "body" if name.startswith(start) else "model"
            tables[role] = f"{holder}[{literal(name.removeprefix(start))}]"
            del outside[name]
    if tables:
        lines.append(f"yield model.at({literal(names[0])}).embedding({_keywords(tables)})")
    return [part for line in (*lines, *_left_over(outside)) for part in _wrapped(line)]


def _wrapped(line: str) -> list[str]:
    """A long call gets its arguments on a line of their own."""
    call = re.fullmatch(
        r"( *)(yield layer\.\w+\(|yield model\.at\(.\w+.\)\.\w+\(|for layer in body\.layers\()(.*)(\):?)",
        line,
    )
    if len(line) <= 106 or not call:
        return [line]
    return [call[1] + call[2], f"{call[1]}    {call[3]}", call[1] + call[4]]


def _is(role: str, name: str) -> bool:
    leaf = next((part for part in reversed(name.split(".")) if not is_number(part)), "")
    return bool(re.fullmatch(_WORDS[role], leaf, re.IGNORECASE))


def _shared(a: str, b: str) -> int:
    """How many leading parts two names have in common."""
    return len(common_start([tuple(a.split(".")), tuple(b.split("."))]))


def _keywords(roles: Mapping[str, str]) -> str:
    return ", ".join(f"{role}={source}" for role, source in roles.items())


def _left_over(shapes: Shapes) -> Iterator[str]:
    for name in list(shapes)[:6]:
        yield f"# CONFIRM: {literal(name)} {list(shapes[name])} has no role, and is measured as it is stored."
    if len(shapes) > 6:
        yield f"# CONFIRM: {len(shapes) - 6} more have none; `terrain plugin check` lists them."


def _stack_name(path: str, config: Config, taken: list[str]) -> str:
    words = (("vision", "vis|image"), ("text", "text_model"), ("decoder", "decoder"), ("encoder", "encoder"))
    guess = "vision" if "patch_size" in config else "encoder"
    if re.search("CausalLM|LMHead", str(config.get("architectures"))):
        guess = "decoder"
    name = next((name for name, word in words if re.search(word, path)), guess)
    return path if name in taken else name


def _config_keys(config: Config, stack: str, depth: int, width: int | None) -> tuple[str, list[str]]:
    """The section and the keys whose values fit the tensors. The usual keys need no mention."""

    def key(section: Config, pattern: re.Pattern[str], usual: str, value: int | None) -> str | None:
        names = (name for name, n in section.items() if type(n) is int and value in (None, n))
        fitting = [name for name in names if pattern.fullmatch(name) and not KV_HEADS.fullmatch(name)]
        return min(fitting, key=lambda name: (stack not in name, name != usual, len(name)), default=None)

    sections = dict(_sections(config))
    fitting = [name for name, section in sections.items() if key(section, DEPTH, "", depth)]
    name = min(fitting, key=lambda n: (not key(sections[n], WIDTH, "", width), stack not in n), default="")
    arguments = []
    for argument, pattern, usual, value in (
        ("heads", HEADS, "num_attention_heads", None),
        ("width", WIDTH, "hidden_size", width),
        ("depth", DEPTH, "num_hidden_layers", depth),
    ):
        found = key(sections[name], pattern, usual, value)
        if not found and usual in sections[name]:  # the usual key contradicts the tensors, so none is read
            arguments.append(f'{argument}=""')
        elif found and found != usual:
            arguments.append(f"{argument}={literal(found)}")
    return f".section({literal(name)})" if name else "", arguments


def _sections(config: Config, path: str = "") -> Iterator[tuple[str, Config]]:
    yield path, config
    for name, value in config.items():
        if isinstance(value, Mapping) and path.count(".") < 2:
            yield from _sections(value, f"{path}.{name}".lstrip("."))


def _layer(shapes: Shapes) -> Iterator[str]:
    """The lines that describe one layer. The names that they use are taken out of `shapes`."""
    flipped = any(_is("qkv", name) and s[1:] == (3 * s[0],) for name, s in shapes.items())
    if flipped:
        yield "# CONFIRM: the fused weight is [in, out], so the layer's others are taken to be so too."

    def source(name: str) -> str:
        return f"layer[{literal(name)}].weight.T" if flipped else literal(name)

    matrices = {name: shape[::-1] if flipped else shape for name, shape in shapes.items() if len(shape) == 2}
    kinds = set()
    queries = [name for name in matrices if _is("q", name) or _is("qkv", name)]
    for first in sorted(queries, key=_CROSS.findall):  # self-attention comes first
        cross = bool(_CROSS.search(first))
        parent = first.rpartition(".")[0]
        beside = [name for name in matrices if name.rpartition(".")[0] == parent]
        names = [first]
        if not _is("qkv", first):
            names += [name for role in "kv" for name in beside if _is(role, name)]
        outputs = [
            n for n in matrices if _is("o", n) and (n in beside or _ATTENTION.search(n)) and n in shapes
        ]
        if cross in kinds or len(names) != (1 if _is("qkv", first) else 3) or not outputs:
            continue
        out = max(outputs, key=lambda name: _shared(name, first))
        parts = [source(name) for name in names]
        if len(names) == 1:
            yield from _fused(first, matrices[first][0], matrices[out][1], flipped)
            parts = ["q", "k", "v"]
        parts.append(source(out))
        if cross:
            parts.append("cross=True")
        yield f"yield layer.attention({', '.join(parts)})"
        kinds.add(cross)
        for name in (*names, out):
            del shapes[name]
    yield from _mlp({name: s for name, s in matrices.items() if name in shapes}, shapes, source)
    roles = {re.sub(r"\W", "_", n, flags=re.ASCII): n for n, shape in shapes.items() if len(shape) > 2}
    roles = {
        role: name
        for role, name in roles.items()
        if re.fullmatch(r"\w*conv\w*", role) and role.isidentifier()
    }
    if roles:
        yield "# CONFIRM: these are convolutions, each [out, in, *kernel]."
        yield f"yield layer.conv({_keywords({role: literal(name) for role, name in roles.items()})})"
    yield from _left_over({name: shape for name, shape in shapes.items() if name not in roles.values()})


def _fused(name: str, rows: int, query_rows: int, flipped: bool) -> Iterator[str]:
    yield f"fused = layer[{literal(name)}].weight{'.T' if flipped else ''}"
    if rows != 3 * query_rows:
        yield "# CONFIRM: the rows are all of Q, then fewer of K and of V."
        yield "shared = (fused.shape[0] - fused.shape[1]) // 2"
        yield "q, k, v = fused.split([fused.shape[1], shared, shared])"
    elif name.endswith("query_key_value"):
        yield "# CONFIRM: the rows are Q, K and V of one head, then of the next. For thirds: fused.split(3)"
        yield "if not layer.heads:"
        yield '    raise Mismatch("the fused weight cannot be cut without a head count; give --heads")'
        yield "width = fused.shape[1]"
        yield "by_head = fused.reshape(layer.heads, 3, -1, width)"
        yield "q, k, v = (by_head[:, i].reshape(-1, width) for i in range(3))"
    else:
        yield "# CONFIRM: the rows are all of Q, then K, then V. If they alternate by head, the check says so."
        yield "q, k, v = fused.split(3)"


def _mlp(matrices: Shapes, shapes: Shapes, source: Callable[[str], str]) -> Iterator[str]:
    """An MLP is a matrix that narrows to the stream, and one or two that widen to fit it."""
    for down in sorted(matrices, key=lambda n: (not _is("down", n), matrices[n][0] - matrices[n][1])):
        width, neurons = matrices[down]
        ups = [name for name, shape in matrices.items() if name != down and shape == (neurons, width)]
        fused = [name for name, shape in matrices.items() if shape == (2 * neurons, width)]
        ups.sort(key=lambda name: _is("gate", name))
        if len(ups) in (1, 2):
            roles = dict(zip(("up", "gate"), map(source, ups), strict=False))
            gated = ", and the activation is applied to `gate`" if "gate" in roles else ""
            yield f"# CONFIRM: `up` feeds `down`{gated}."
        elif len(fused) == 1:
            ups = fused
            roles = {"up": "up", "gate": "gate"}
            yield "# CONFIRM: the gate, to which the activation is applied, is the first half."
            yield f"gate, up = layer[{literal(ups[0])}].weight.split(2)"
        else:
            continue
        yield f"yield layer.mlp({_keywords(roles | {'down': source(down)})})"
        for name in (*ups, down):
            del shapes[name]
        return
