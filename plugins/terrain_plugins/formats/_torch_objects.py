"""What the shells of a PyTorch pickle stand for: tensors, arrays, modules, or plain containers."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from terrain import Checkpoint, File, FileTensor, Floats, Span, Tensor, TerrainError, unnest
from terrain_plugins.formats._files import ByteSwapped, Decoded
from terrain_plugins.formats._torch_archives import Storage, open_archive, width
from terrain_plugins.formats._unpickling import Entries, Shell, Unpickled, safe_key

_TYPES = re.compile(
    r"b?float(16|32|64)|float8_e(4m3fn|5m2|4m3fnuz|5m2fnuz|8m0fnu)|u?int(8|16|32|64)|bool|complex\d+"
)
_MOST_REPEATS = 2**24  # the size of a tensor that is expanded from fewer stored values
_DENSE = "save dense float weights"
_UNREADABLE = {
    "_rebuild_sparse_tensor": f"is a sparse tensor; {_DENSE}",
    "_rebuild_nested_tensor": f"is a nested tensor; {_DENSE}",
    "_rebuild_qtensor": f"is quantised by torch.ao; {_DENSE}",
    "_rebuild_meta_tensor_no_storage": "was saved from the meta device, and has no values",
    "stored": f"is a bare storage; {_DENSE}",
}
_ONE_RANK = "is one rank's part of a distributed tensor; save with torch.distributed.checkpoint, or gather it"


@dataclass(frozen=True, eq=False)
class _Unreadable(Tensor):
    """Refuses the file if it is among the weights, but not if it is among the optimiser's state."""

    why: str

    def read(self, rows: slice = slice(None)) -> Floats:
        raise TerrainError(f"a tensor {self.why}")


def read_torch(file: File) -> Checkpoint:
    """Every tensor of a file that `torch.save` or `pickle.dump` wrote."""
    objects = Objects(file)
    content = objects.archive.content
    checkpoint = unnest(content, objects.expand)
    for key, tensor in checkpoint.tensors.items():
        if isinstance(tensor, _Unreadable):
            raise TerrainError(f"{file}: {key} {tensor.why}")
        if tensor.storage in objects.transposed:
            checkpoint.axes[key] = "in, out" if objects.transposed[tensor.storage] else "out, in"
    if objects.archive.has_constants:
        checkpoint.set_aside("constants", "tensors that TorchScript folded into its code", unread=True)
    if isinstance(content, dict) and (arguments := _plain_settings(content.get("model_args"))):
        checkpoint.config["model_args"] = arguments
    if isinstance(content, dict) and (records := _records(content)):
        checkpoint.config["records"] = records
    return checkpoint


class Objects:
    """Interprets the shells of one file. `transposed` has what pickled convolutions say of their storages."""

    def __init__(self, file: File) -> None:
        self.file, self.archive = file, open_archive(file)
        self.transposed: dict[Hashable, bool] = {}

    def expand(self, value: object) -> object:
        """A shell as a tensor, or as a container of further values. Anything else stays as it is."""
        if not isinstance(value, Shell):
            return value
        if tensor := self.tensor(value):
            return tensor
        attributes = _attributes(value)
        if "_parameters" in attributes or value.name.startswith("__torch__."):
            return {"": self._members(value, attributes)}
        if value.name == "collections.OrderedDict":
            return _mapping(value)
        contents = value.items | attributes | dict(enumerate(value.elements))
        unnamed = {"arguments": value.arguments, "state": None if attributes else value.state}
        return unnamed | contents

    def tensor(self, shell: Shell) -> Tensor | None:
        """None for a shell that is neither a tensor nor an array."""
        package, function = shell.name.partition(".")[0], shell.name.rpartition(".")[2]
        arguments = shell.arguments
        if package == "numpy":
            return self._array(function, shell)
        if package == "jax" and function in ("_reconstruct_array", "reconstruct_device_array"):
            return self._array("_reconstruct", Shell(shell.name, state=arguments[2]))  # NumPy's own state
        if function == "ShardedTensor" or (function == "_rebuild_from_type_v2" and _is_dtensor(arguments)):
            return _Unreadable((), "", _ONE_RANK)
        if package not in ("torch", "stored") or not arguments:
            return None
        if function in _UNREADABLE:
            return _Unreadable((), "", _UNREADABLE[function])
        if function == "_rebuild_wrapper_subclass":
            return _Unreadable((), "", f"is a {arguments[0].name}; save it as safetensors, or {_DENSE}")
        if function.startswith("_rebuild_from_type"):
            return self.tensor(Shell(arguments[0].name, arguments[2]))
        if function.startswith(("_rebuild_parameter", "_rebuild_device", "_rebuild_xla")):
            return self.tensor(arguments[0])
        if function.startswith("_rebuild_tensor"):
            storage, offset, shape, strides = self._storage(arguments[0]), *arguments[1:4]
            dtype = arguments[6].name.removeprefix("torch.") if function.endswith("v3") else storage.dtype
            return self._view(storage.span, dtype, offset, shape, strides, self.archive.big_endian)
        return None

    def _storage(self, shell: Shell) -> Storage:
        if shell not in self.archive.storages:
            if shell.name != "torch.storage._load_from_bytes":  # as `pickle.dump` writes a tensor
                raise self.file.corrupt("a tensor has no storage")
            inner = open_archive(Decoded(self.file, _bytes(shell.arguments[0])))
            self.archive.storages[shell] = next(iter(inner.storages.values()))
        return self.archive.storages[shell]

    def _view(
        self, span: Span, dtype: str, offset: int, shape: Sequence[int], strides: Sequence[int], swapped: bool
    ) -> Tensor:
        if not _TYPES.fullmatch(dtype):
            return _Unreadable((), "", f"has the type {dtype}, which is not read; {_DENSE}")
        numbers = [offset, *shape[:64], *strides[:64]]
        if len(shape) != len(strides) or not all(type(n) is int and 0 <= n < 2**62 for n in numbers):
            raise self.file.corrupt("a tensor's shape is not made of counts")
        shape, strides, step = tuple(shape[:64]), tuple(strides[:64]), width(dtype)
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        size, stored = math.prod(shape), span.length // step
        if size and (last >= stored or size > max(stored, _MOST_REPEATS)):
            raise self.file.corrupt("a tensor is larger than its storage")
        if swapped:
            span = Span(ByteSwapped(*span, step), 0, span.length)
        return FileTensor(shape, dtype, span.file, span.offset + offset * step, strides)

    def _array(self, function: str, shell: Shell) -> Tensor | None:
        """A NumPy array of numbers, whose values are in the pickle itself."""
        if function == "_reconstruct" and shell.state:
            shape, kind, fortran, content = shell.state[-4:]
        elif function == "_frombuffer":
            content, kind, shape, order = shell.arguments[:4]
            fortran = order == "F"
        else:
            return None
        if (dtype := _array_type(kind.arguments[0])) is None:
            return None
        if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**62 for n in shape):
            raise self.file.corrupt("an array's shape is not made of counts")
        strides = [math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape))]
        file = Decoded(self.file, _bytes(content))
        return self._view(Span(file, 0, file.size), dtype, 0, shape, strides, kind.state[1] == ">")

    def _members(self, module: Shell, attributes: Entries) -> Entries:
        """What the module's `state_dict` has, and its children. TorchScript keeps all as attributes."""
        members = attributes
        if "_parameters" in attributes:
            groups = (_mapping(attributes.get(group)) for group in ("_parameters", "_buffers", "_modules"))
            passing = attributes.get("_non_persistent_buffers_set", [])
            passing = passing.arguments[0] if isinstance(passing, Shell) else passing
            left_out = set(map(safe_key, passing))
            members = {name: v for group in groups for name, v in group.items() if name not in left_out}
        # In groups, a transposed convolution has its outputs along neither axis alone.
        is_convolution = "Conv" in module.name.rpartition(".")[2] or "transposed" in attributes
        if is_convolution and attributes.get("groups", 1) == 1:
            transposed = attributes.get("transposed") is True or "ConvTranspose" in module.name
            tensors = (self.tensor(member) for member in members.values() if isinstance(member, Shell))
            self.transposed |= {t.storage: transposed for t in tensors if t and len(t.shape) > 2}
        return members


def _array_type(code: object) -> str | None:
    """The name of a type of numbers. NumPy pickles its own as a code, and those of ml_dtypes as a class."""
    if isinstance(code, Shell):
        return code.name.rpartition(".")[2]
    if not isinstance(code, str) or not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|[fc]16", code):
        return None
    return "float128" if code == "f16" else np.dtype(code).name


def _is_dtensor(arguments: tuple[Unpickled, ...]) -> bool:
    return len(arguments) > 1 and arguments[1].name.endswith(".DTensor")


def _attributes(shell: Shell) -> Entries:
    """An object with slots has its attributes in a pair of dicts."""
    states = shell.state if isinstance(shell.state, tuple) and len(shell.state) == 2 else [shell.state]
    if not all(state is None or isinstance(state, dict) for state in states):
        return {}
    return {name: value for state in states for name, value in (state or {}).items()}


def _mapping(value: object) -> Entries:
    """The entries of a dict or an OrderedDict. Python 2 passed the latter a list of pairs."""
    if not isinstance(value, Shell):
        return value if isinstance(value, dict) else {}
    pairs = value.arguments[0] if value.arguments and isinstance(value.arguments[0], list) else []
    return {safe_key(key): item for key, item in pairs} | value.items


def _bytes(value: object) -> bytes:
    """Protocol 2 has no bytes, and writes them as text that `_codecs.encode` converts."""
    if isinstance(value, Shell):
        value = value.arguments[0] if value.arguments else b""
    if not isinstance(value, str | bytes | bytearray):
        raise ValueError("an array has no values")
    return value.encode("latin-1") if isinstance(value, str) else bytes(value)


def _records(content: Entries) -> dict[str, float]:
    """The plain numbers beside the weights, such as the step and the loss."""
    numbers = {name: n for name, n in content.items() if type(n) in (int, float) and abs(n) < 2**62}
    return {name: n for name, n in numbers.items() if isinstance(name, str)}


def _plain_settings(value: object) -> dict[str, int]:
    entries = _attributes(value) if isinstance(value, Shell) else _mapping(value)
    return {
        name: n for name, n in entries.items() if isinstance(name, str) and type(n) is int and abs(n) < 2**62
    }
