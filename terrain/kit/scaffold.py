"""Write a new plugin package."""

import json
import keyword
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from terrain import registry
from terrain.checkpoint.tensors import Checkpoint
from terrain.errors import TerrainError
from terrain.kit.drafting import draft, literal
from terrain.kit.sample_models import headers, sample_model
from terrain.model.matching import model_type

# Names that the generated files use for something else.
_RESERVED = ("adapter", "metric", "kit", "report", "range", "sum", "int")


@dataclass
class Package:
    folder: Path
    source: str  # the plugin's file, inside the folder
    model: str | None  # what to check it on
    marks: int  # guesses for the author to confirm


def create(name: str, kind: Literal["adapter", "metric"], model: str | None, out: str | None) -> Package:
    """Everything is worked out before the folder is made, and a folder that exists is never touched."""
    import jinja2

    name = name.removeprefix("terrain-").replace("-", "_")
    if not re.fullmatch(r"[a-z]([a-z0-9_]{0,62}[a-z0-9])?", name):
        raise TerrainError(
            f"{name!r} cannot name a plugin: use lower-case letters, digits and _, as in my_model"
        )
    if name == "plugins":
        raise TerrainError("terrain_plugins is terrain's own package; choose another name")
    project, module = f"terrain-{name.replace('_', '-')}", f"terrain_{name}"
    folder = Path(out or project).expanduser()
    if os.path.lexists(folder):
        raise TerrainError(f"{folder} exists, and is left as it is; choose another name, or another --out")
    if rivals := registry.claims(kind).get(name):
        raise TerrainError(f"the {kind} {name} is installed already ({rivals[0].value}); choose another name")
    taken = keyword.iskeyword(name) or name in _RESERVED or name.startswith("test")
    function = f"my_{name}" if taken else name
    fields = {"name": name, "kind": kind, "project": project, "module": module, "function": function}
    files = {f"{module}/__init__.py": ""}
    body: list[str] = []
    if kind == "adapter":
        checkpoint = _read(model) if model else _sample(name)
        try:
            body = draft(checkpoint)
        except TerrainError as error:
            raise TerrainError(f"{model}: {error}") from error
        declared = model_type(checkpoint.config)
        fields["model_type"] = literal(declared) if declared else ""
        files["tests/headers.json"] = _headers_file(checkpoint)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("terrain.kit"), trim_blocks=True, keep_trailing_newline=True
    )
    source = f"{module}/{kind}.py"
    for path in ("pyproject.toml", source, f"tests/test_{kind}.py"):
        files[path] = templates.get_template(f"{Path(path).name}.jinja").render(fields, body=body)
    _write(folder, files)
    if kind == "adapter" and not model:
        model = str(folder / "tests/headers.json")
    return Package(folder, source, model, sum("# CONFIRM" in line for line in body))


def _read(model: str) -> Checkpoint:
    if (checkpoint := sample_model(model).checkpoint) is None:
        raise TerrainError(f"{model} has no tensor names to draft from; give a checkpoint")
    return checkpoint


def _sample(name: str) -> Checkpoint:
    """A made-up transformer, so that a package without a model starts from a working adapter."""
    layer = {f"attention.{role}": (32, 32) for role in ("query", "key", "value", "out")}
    layer |= {"mlp.up": (64, 32), "mlp.down": (32, 64)}
    shapes = {f"blocks.{n}.{key}.weight": shape for n in range(2) for key, shape in layer.items()}
    config = {"model_type": name, "num_attention_heads": 4, "hidden_size": 32, "num_hidden_layers": 2}
    return headers({"token_embedding.weight": (100, 32), **shapes}, config)


def _headers_file(checkpoint: Checkpoint) -> str:
    """JSON with a line for each tensor."""
    shapes = (
        f"  {json.dumps(checkpoint.names.get(key, key))}: {list(tensor.shape)}"
        for key, tensor in checkpoint.tensors.items()
    )
    config = json.dumps(checkpoint.config, default=str)
    return f'{{\n "config": {config},\n "shapes": {{\n' + ",\n".join(shapes) + "\n }\n}\n"


def _write(folder: Path, files: dict[str, str]) -> None:
    folder.mkdir(parents=True)
    try:
        for path, content in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(content, encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder)
        raise
