"""What `terrain inspect` shows."""

from collections import defaultdict

from terrain.aliases import Json
from terrain.cli.screen import console, model_line, table, text
from terrain.formatting import first_few
from terrain.model.loading import Model


def layout_data(model: Model) -> Json:
    weights = [
        {
            **address._asdict(),
            "tensor": weight.key,
            "shape": weight.shape,
            "dtype": weight.stored.dtype,
            "heads": site.heads,
            "kv_heads": site.kv_heads,
            "heads_inferred": site.heads_inferred,
            "reads": weight.wiring.reads and str(weight.wiring.reads),
            "writes": weight.wiring.writes and str(weight.wiring.writes),
            "foldable": weight.foldable,
        }
        for site in model.layout.sites
        for address, weight in site.items()
    ]
    return {**model.record(), "weights": weights}


def print_layout(model: Model, everything: bool) -> None:
    screen = console()
    screen.print(model_line(model.record()))
    groups = defaultdict(list)
    weights = layout_data(model)["weights"]
    for index, weight in enumerate(weights):
        if everything or len(weight["shape"]) > 1:
            stack = " ".join(filter(None, [weight["component"], weight["stack"]]))
            groups[stack, weight["kind"], weight["role"], index if everything else 0].append(weight)
    rows = [
        [stack, kind, role, *_describe(group), *([group[0]["tensor"]] if everything else [])]
        for (stack, kind, role, _), group in groups.items()
    ]
    header = ["stack", "kind", "role", "count", "layers", "shape", "heads"]
    header += ["tensor"] if everything else []
    stacks = [stack for stack, *_ in groups]
    screen.print(table(header, sorted(rows, key=lambda row: stacks.index(row[0]))))
    if vectors := len(weights) - sum(map(len, groups.values())):
        screen.print(text(f"{vectors} vectors, such as biases and norm gains; --all lists them"))
    for alias, key in model.layout.tied.items():
        screen.print(text(f"tied: {alias} is {key}"))
    skipped = defaultdict(list)  # tensors with one cause share a line
    for key, reason in model.layout.skipped.items():
        skipped[key if everything else reason.partition(",")[0]].append(key)
    for keys in skipped.values():
        screen.print(text(f"skipped: {first_few(keys, 1)}: {model.layout.skipped[keys[0]]}"))


def _describe(group: list[Json]) -> list[str]:
    layers = sorted({weight["layer"] for weight in group} - {None})
    shapes = list(dict.fromkeys("×".join(map(str, weight["shape"])) for weight in group))
    heads = dict.fromkeys(map(_heads, group)) if group[0]["kind"].endswith("attention") else {}
    return [
        str(len(group)),
        "–".join(map(str, dict.fromkeys(layers[:1] + layers[-1:]))),
        ", ".join(shapes[:2]) + (", …" if len(shapes) > 2 else ""),
        ", ".join(heads),
    ]


def _heads(weight: Json) -> str:
    if not weight["heads"]:
        return "unknown"
    count = weight["kv_heads"] if weight["role"] in ("k", "v") else weight["heads"]
    return f"{count} (inferred)" if weight["heads_inferred"] else str(count)
