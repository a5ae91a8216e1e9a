"""Parse a pickle into an inert description of what it would do.

Python's own unpickler is not used even with a restricted `find_class`: a few damaged bytes make it allocate
gigabytes, and it hands unchecked state to the C code of whatever class is allowed.
"""

import dataclasses
import pickletools
from typing import Any

from dask_h5dist._objects.nodes import MAX_DEPTH

# Shared references let a short pickle stand for an enormous tree.
MAX_VALUES = 10_000_000


class RefusedError(Exception):
    """The pickle may be sound, but only Python's unpickler can load it."""


@dataclasses.dataclass(frozen=True)
class Global:
    """A reference to a class or function, by name."""

    name: str


@dataclasses.dataclass(eq=False)
class Term:
    """A container to build or a call to make.

    For the kinds `call` and `new`, `head` is the callable and its arguments.
    """

    kind: str
    head: list[Any] = dataclasses.field(default_factory=list)
    items: list[Any] = dataclasses.field(default_factory=list)
    state: list[Any] = dataclasses.field(default_factory=list)


_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
# The kind of container an opcode builds, and how many values it takes. None takes all since the last mark.
_BUILDERS = {
    "EMPTY_LIST": ("list", 0),
    "EMPTY_DICT": ("dict", 0),
    "EMPTY_SET": ("set", 0),
    "EMPTY_TUPLE": ("tuple", 0),
    "TUPLE1": ("tuple", 1),
    "TUPLE2": ("tuple", 2),
    "TUPLE3": ("tuple", 3),
    "TUPLE": ("tuple", None),
    "LIST": ("list", None),
    "DICT": ("dict", None),
    "FROZENSET": ("frozenset", None),
}
_FILLERS = {
    "APPEND": ("list", 1),
    "APPENDS": ("list", None),
    "SETITEM": ("dict", 2),
    "SETITEMS": ("dict", None),
    "ADDITEMS": ("set", None),
}


class _Parser:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.below_marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int | None) -> list[Any]:
        if count is None:
            taken, self.stack = self.stack, self.below_marks.pop()
            return taken
        return [self.stack.pop() for _ in range(count)][::-1]

    def step(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
        elif opcode in _CONSTANTS:
            self.stack.append(_CONSTANTS[opcode])
        elif opcode in _BUILDERS:
            kind, count = _BUILDERS[opcode]
            items = self.take(count)
            self.stack.append(Term(kind, items=items))
        elif opcode in _FILLERS:
            kind, count = _FILLERS[opcode]
            items = self.take(count)
            if self.stack[-1].kind not in (kind, "call", "new"):
                raise ValueError(f"{opcode} is applied to a {self.stack[-1].kind}")
            self.stack[-1].items.extend(items)
        elif opcode == "MARK":
            self.below_marks.append(self.stack)
            self.stack = []
        elif opcode in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
        elif opcode in ("GET", "BINGET", "LONG_BINGET"):
            self.stack.append(self.memo[argument])
        elif opcode == "GLOBAL":
            self.stack.append(Global(argument.replace(" ", ".")))
        elif opcode == "STACK_GLOBAL":
            self.stack.append(Global(".".join(self.take(2))))
        elif opcode in ("REDUCE", "NEWOBJ"):
            self.stack.append(Term("call" if opcode == "REDUCE" else "new", head=self.take(2)))
        elif opcode == "BUILD":
            state = self.stack.pop()
            self.stack[-1].state.append(state)
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            raise RefusedError(f"it uses the instruction {opcode}")


def _measure(value: Any, known: dict[Term, tuple[int, int]], depth: int) -> tuple[int, int]:
    """Return the height of a tree and its number of values, refusing those past the limits."""
    if not isinstance(value, Term):
        return 0, 1
    if depth <= MAX_DEPTH and value not in known:
        parts = [_measure(part, known, depth + 1) for part in (*value.head, *value.items, *value.state)]
        known[value] = 1 + max((part[0] for part in parts), default=0), 1 + sum(part[1] for part in parts)
    if value not in known or depth + known[value][0] > MAX_DEPTH + 1:
        raise RefusedError(f"it contains itself or is nested more than {MAX_DEPTH} levels deep")
    if known[value][1] > MAX_VALUES:
        raise RefusedError(f"it expands to more than {MAX_VALUES:,} values")
    return known[value]


def parse_pickle(data: bytes) -> Any:
    """Return a literal, a `Global` or a `Term`. The tree is finite and within the limits."""
    parser = _Parser()
    for opcode, argument, _ in pickletools.genops(data):
        parser.step(opcode.name, argument)
    if len(parser.stack) != 1 or parser.below_marks:
        raise ValueError("it does not end with exactly one value")
    _measure(parser.stack[0], {}, 0)
    return parser.stack[0]
