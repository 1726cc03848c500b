"""A trained model as a folder: config.json, model.safetensors, and the hashes of its training images."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save

import terrain
from terrain_plugins.data.files import blaming, digest, file_hash, read_text

from . import MODEL_TYPE
from .models.base import Model, Shape
from .models.linear import LinearMaps
from .models.paper import FusionTransformer
from .models.towers import Towers

FORMAT_VERSION = 1
CONFIG, WEIGHTS, TRAINING_IMAGES = "config.json", "model.safetensors", "training-images.json"
KINDS: dict[str, type[Model]] = {model.kind: model for model in (FusionTransformer, LinearMaps, Towers)}


@dataclass(frozen=True)
class EncoderReference:
    """What finds a frozen encoder again, and tells whether it is still the same."""

    name: str
    """A Hub id with its commit, or a path. The stored path starts at the model's folder or at `~`."""
    fingerprint: str
    weights: str
    """A hash of the weight files, which outlasts a copy or a move as a local fingerprint does not."""

    @classmethod
    def to(cls, source: terrain.Source) -> EncoderReference:
        on_hub = f"{'/'.join(filter(None, [source.repo, source.subfolder]))}@{source.revision}"
        local = source.files[0] if source.name == source.files[0].stem else source.folder
        return cls(on_hub if source.repo else str(local), source.fingerprint, _weights_hash(source))

    def stored_in(self, folder: Path) -> EncoderReference:
        """Without an absolute path, or one that leads through the user's name: people share models."""
        if not os.path.isabs(self.name):
            return self
        path, start, home = Path(self.name).resolve(), folder.resolve(), Path.home().resolve()
        if path.is_relative_to(home) and not start.is_relative_to(home):
            return replace(self, name=f"~/{path.relative_to(home).as_posix()}")
        if path.drive != start.drive:  # no relative path leads there, so the user will have to name it
            return replace(self, name=f"../{path.name}")
        return replace(self, name=Path(os.path.relpath(path, start)).as_posix())

    def read_from(self, folder: Path) -> EncoderReference:
        """The reverse of `stored_in`."""
        if not self.name.startswith(("..", "~/")):
            return self
        return replace(self, name=os.path.normpath(folder.resolve() / Path(self.name).expanduser()))

    def locate(self, name: str | None = None) -> terrain.Source:
        """`name` says where the encoder is now, if it has moved."""
        if not name and os.path.isabs(self.name) and not os.path.exists(self.name):
            raise terrain.TerrainError(
                f"the model's encoder is not at {self.name}; say where it is with --text or --vision"
            )
        source = terrain.locate(name or self.name)
        if source.fingerprint != self.fingerprint and _weights_hash(source) != self.weights:
            raise terrain.TerrainError(
                f"{name or self.name}: is not the encoder that this model was trained on"
            )
        return source


def _weights_hash(source: terrain.Source) -> str:
    return digest(*map(file_hash, source.files))


@dataclass(frozen=True)
class SavedModel:
    model: Model
    text: EncoderReference
    vision: EncoderReference
    training: terrain.Json
    """How the model was made, for the record."""
    training_images: frozenset[str]

    def save(self, folder: Path) -> None:
        config = {
            "model_type": MODEL_TYPE,
            "format_version": FORMAT_VERSION,
            "kind": self.model.kind,
            "options": self.model.options,
            "text": {"encoder": asdict(self.text.stored_in(folder)), "shape": asdict(self.model.text_shape)},
            "vision": {
                "encoder": asdict(self.vision.stored_in(folder)),
                "shape": asdict(self.model.vision_shape),
            },
            "training": self.training,
        }
        weights = {name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()}
        with _staging(folder) as draft:
            (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            (draft / TRAINING_IMAGES).write_text(json.dumps(sorted(self.training_images)))
            (draft / WEIGHTS).write_bytes(save(weights))
            draft.replace(folder.resolve())

    @classmethod
    def load(cls, folder: Path, device: str = "cpu") -> SavedModel:
        try:
            config = _read_config(folder)
            sides = config["text"], config["vision"]
            model = KINDS[config["kind"]](*(Shape(**side["shape"]) for side in sides), **config["options"])
            model.load_state_dict(load_file(folder / WEIGHTS))
            text, vision = (EncoderReference(**side["encoder"]).read_from(folder) for side in sides)
            images, training = frozenset(_read_json(folder / TRAINING_IMAGES)), config["training"]
        except (KeyError, TypeError, RuntimeError, OSError, SafetensorError) as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise terrain.TerrainError(f"{folder}: the fusion model is damaged ({reason})") from error
        return cls(model.to(device).eval(), text, vision, training, images)


def check_destination(folder: Path) -> None:
    """Fails now if saving would fail after the training."""
    with _staging(folder):
        pass


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """An empty folder that can be renamed to `folder` in one step."""
    with blaming(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError("already exists; name a new or empty folder for the model")
        parent = folder.resolve().parent
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fusion-", dir=parent) as temporary:
            draft = Path(temporary, "model")
            draft.mkdir()
            yield draft


def _read_json(path: Path) -> terrain.JsonValue:
    with blaming(path):
        return json.loads(read_text(path))


def _read_config(folder: Path) -> terrain.Json:
    config = _read_json(folder / CONFIG) if (folder / CONFIG).exists() else None
    if not isinstance(config, dict) or config.get("model_type") != MODEL_TYPE:
        raise terrain.TerrainError(f"{folder}: is not a fusion model; 'terrain fusion train' makes one")
    if config["format_version"] > FORMAT_VERSION:
        raise terrain.TerrainError(
            f"{folder}: has format version {config['format_version']}, and this terrain reads up to "
            f"{FORMAT_VERSION}; upgrade terrain"
        )
    return config
