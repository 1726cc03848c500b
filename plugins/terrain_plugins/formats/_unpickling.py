"""Reads a pickle without importing or calling anything that it names: every object becomes an inert shell.

`pickle.Unpickler` will not do, even with its `find_class` replaced: a file can make it allocate gigabytes for
its memo, or hash nested tuples until the process hangs or dies.
"""

import pickletools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import IO, Any

from terrain import TerrainError

# Whatever a pickle builds. Code takes it for what a sound file has there, and `File.parsing` reports the
# exception that anything else raises.
type Unpickled = Any
type Entries = dict[Hashable, Unpickled]

MOST_STEPS = 12_000_000  # a tensor takes about 35
MOST_BYTES = 2**30  # torch keeps the values of tensors outside the pickle

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False, repr=False, slots=True)
class Shell:
    """Stands for a class or function, or for the result of calling one.

    `name` is dotted, such as "collections.OrderedDict". `state`, `items` and `elements` are what the pickle
    would have put into the object.
    """

    name: str
    arguments: tuple[Unpickled, ...] = ()
    state: Unpickled = None
    items: Entries = field(default_factory=dict)
    elements: list[Unpickled] = field(default_factory=list)


def unpickle(stream: IO[bytes], stored: list[Shell] | None = None) -> Unpickled:
    """The next pickle of a stream. References to data outside it become shells, which join `stored`."""
    machine = _Machine([] if stored is None else stored)
    for step, (opcode, argument, _) in enumerate(pickletools.genops(_Bounded(stream))):  # type: ignore[arg-type]
        if step > MOST_STEPS:
            raise TerrainError(f"the pickle has more than {MOST_STEPS:,} steps, which is terrain's limit")
        machine.run(opcode.name, argument)
    return machine.stack.pop()


class _Bounded:
    """A stream that refuses a length past the limit before anything is allocated for it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.left = stream, MOST_BYTES

    def read(self, count: int) -> bytes:
        self.left -= count
        if self.left < 0:
            raise ValueError(f"its pickle is longer than terrain's limit of {MOST_BYTES:,} bytes")
        return self.stream.read(count)

    def readline(self) -> bytes:
        line = self.stream.readline(2**16)
        self.left -= len(line)
        return line


class _Machine:
    """The pickle machine's stack, marks and memo. A malformed program raises IndexError or the like."""

    def __init__(self, stored: list[Shell]) -> None:
        self.stack: list[Unpickled] = []
        self.below_marks: list[list[Unpickled]] = []
        self.memo: dict[int, Unpickled] = {}
        self.stored = stored

    def run(self, opcode: str, argument: Unpickled) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self.memo[argument & 0xFFFFFFFF] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "MARK":
                self.below_marks.append(stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                target = self.stack[-1]
                (target.elements if isinstance(target, Shell) else target).extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                target = self.stack[-1]
                (target.items if isinstance(target, Shell) else target).update(_entries(values))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._make(opcode, argument)  # which may change the stack that is on top
                self.stack.append(value)

    def _make(self, opcode: str, argument: Unpickled) -> Unpickled:
        if opcode in _LITERALS:
            return argument
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self.memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "LIST" | "FROZENSET":
                return self._pop_to_mark()
            case "DICT":
                return _entries(self._pop_to_mark())
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return Shell(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Shell(".".join(part[:200] for part in self._pop(2)))
            case "EXT1" | "EXT2" | "EXT4":
                return Shell("extension")
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(arguments, tuple):
                    raise ValueError("its pickle calls something without a tuple of arguments")
                return Shell(function.name, arguments)
            case "INST":
                return Shell(argument.replace(" ", "."), tuple(self._pop_to_mark()))
            case "OBJ":
                function, *arguments = self._pop_to_mark()
                return Shell(function.name, tuple(arguments))
            case "BINPERSID" | "PERSID":
                self.stored.append(Shell("stored", (argument or self.stack.pop(),)))
                return self.stored[-1]
        return _CONSTANTS[opcode]

    def _pop(self, count: int) -> list[Unpickled]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Unpickled]:
        values, self.stack = self.stack, self.below_marks.pop()
        return values


def _entries(values: list[Unpickled]) -> Entries:
    return dict(zip(map(safe_key, values[::2]), values[1::2], strict=True))


def safe_key(key: object) -> Hashable:
    """A key that is cheap to hash, whatever the file made of it."""
    small_number = isinstance(key, int) and abs(key) < 2**60
    return key if small_number or isinstance(key, str | Shell) else Shell("key", (key,))
