"""Load a pickle that holds only plain values and instances of registered classes, without running it.

It is parsed into a tree of `Term`s, which are then built with the constructors listed here. Python's own
unpickler is not used even with a restricted `find_class`: a few damaged bytes make it allocate gigabytes,
and it hands unchecked state to the C code of whatever class is allowed.
"""

import dataclasses
import datetime as dt
import decimal
import enum
import math
import pathlib
import pickletools
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._objects import classes
from dask_h5dist._objects.arrays import SCALAR_TYPES
from dask_h5dist._objects.containers import SEQUENCES
from dask_h5dist._objects.nodes import MAX_DEPTH
from dask_h5dist.errors import DamagedError, UnsupportedError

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


# Types that may appear as values, for example as the dtype among keyword arguments.
_TYPES: dict[str, type] = {
    **{f"builtins.{cls.__name__}": cls for cls in (object, bool, int, float, complex, str, bytes, dict)},
    **{f"builtins.{name}": cls for name, cls in SEQUENCES.items()},
    **{f"numpy.{name}": cls for name, cls in SCALAR_TYPES.items()},
    "numpy.ndarray": np.ndarray,
}


def _typed(cls: Callable[..., Any], *allowed: type) -> Callable[..., Any]:
    """Guard a constructor, so that `bytearray(10**12)` and its like are never called."""

    def construct(*arguments: Any) -> Any:
        if not all(type(argument) in allowed for argument in arguments):
            raise TypeError(f"unexpected arguments for {cls.__name__}")
        return cls(*arguments)

    return construct


def _clock(cls: type[dt.date] | type[dt.time]) -> Callable[..., Any]:
    def construct(packed: bytes, *zone: Any) -> Any:
        value = _typed(cls, bytes, dt.timezone)(packed, *zone)
        # These classes do not validate their pickled bytes, so parse the result to catch impossible dates.
        cls.fromisoformat(value.isoformat())
        return value

    return construct


def _latin1(text: str, encoding: str) -> bytes:
    # Looking up any other codec could import a module.
    if encoding != "latin1":
        raise RefusedError(f"it needs the text encoding {encoding!r}")
    return text.encode("latin1")


def _dtype(code: str, state: tuple[Any, ...]) -> DType:
    _, order, subarray, names, fields, itemsize, *_ = state
    if not re.fullmatch(r"[biufcSUVOMm]\d{1,9}", code) or order not in ("<", ">", "|", "="):
        raise RefusedError(f"it holds the dtype {code!r}")
    description: Any = order + code
    if subarray is not None:
        description = subarray
    elif names is not None:
        formats, offsets = ([fields[name][part] for name in names] for part in (0, 1))
        description = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
    elif code[0] in "Mm":
        unit, step = state[-1][1][:2]
        description += "" if unit == b"generic" else f"[{step:d}{unit.decode()}]"
    dtype: DType = np.dtype(description)
    return dtype


def _array(data: Any, dtype: DType, shape: tuple[int, ...], order: Any) -> Array:
    if not isinstance(dtype, np.dtype) or order not in ("C", "F"):
        raise TypeError("unexpected arguments for an array")
    if dtype.kind == "O" and type(data) is list:
        return np.fromiter(data, object, len(data)).reshape(shape)
    if dtype.hasobject or not dtype.itemsize:
        raise RefusedError(f"it holds an array of {dtype}")
    if type(data) not in (bytes, bytearray) or len(data) != math.prod(map(int, shape)) * dtype.itemsize:
        raise ValueError("an array's data does not match its shape")
    if dtype.kind == "U" and np.frombuffer(data, f"{dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("an array of text holds something that is no character")
    return np.frombuffer(bytearray(data), dtype).reshape(shape, order=order)


def _scalar(dtype: DType, data: bytes) -> Any:
    return dtype.type() if data == b"" and dtype.kind in "SU" else _array(data, dtype, (), "C")[()]


_CALLS: dict[str, Callable[..., Any]] = {
    "builtins.complex": _typed(complex, float),
    "builtins.set": _typed(set, list),
    "builtins.frozenset": _typed(frozenset, list),
    "builtins.bytes": _typed(bytes),
    "builtins.bytearray": _typed(bytearray, bytes),
    "builtins.range": _typed(range, int),
    "builtins.slice": slice,
    "_codecs.encode": _latin1,
    "datetime.date": _clock(dt.date),
    "datetime.time": _clock(dt.time),
    "datetime.datetime": _clock(dt.datetime),
    "datetime.timedelta": _typed(dt.timedelta, int),
    "datetime.timezone": _typed(dt.timezone, dt.timedelta, str),
    "decimal.Decimal": _typed(decimal.Decimal, str),
    "pathlib.PosixPath": _typed(pathlib.Path, str),
    "pathlib.PurePosixPath": _typed(pathlib.PurePosixPath, str),
    "pathlib.PureWindowsPath": _typed(pathlib.PureWindowsPath, str),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array,
}
# Calls that come with state or items, or whose meaning depends on their arguments.
_SPECIAL = (
    "builtins.getattr",
    "collections.OrderedDict",
    "copyreg._reconstructor",
    "numpy._core.multiarray._reconstruct",
    "numpy.dtype",
)
# Where earlier pickle protocols, and other versions of Python and NumPy, keep the same things.
_RENAMED = {
    "__builtin__.xrange": "builtins.range",
    "__builtin__.": "builtins.",
    "copy_reg.": "copyreg.",
    "numpy.core.": "numpy._core.",
    "pathlib._local.": "pathlib.",
}


def _canonical(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _RENAMED.items() if name.startswith(old)), name)


def _pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _instance(cls: Any, arguments: tuple[Any, ...], states: list[Any]) -> Any:
    """Rebuild an instance of a registered class without calling its constructor."""
    if classes.is_named_tuple(cls) and len(arguments) == len(cls._fields) and not states:
        return tuple.__new__(cls, arguments)
    if arguments or not classes.is_plain(cls) or len(states) > 1:
        raise RefusedError(f"it calls {classes.qualified_name(cls)}")
    if states and hasattr(cls, "__setstate__"):
        instance = classes.rebuild(cls, {})
        instance.__setstate__(states[0])
    else:
        state = states[0] if states else {}
        if type(state) is tuple:
            attributes, slots = state
            state = {**(attributes or {}), **slots}
        instance = classes.rebuild(cls, state)
    if missing := classes.missing_fields(cls, classes.state_of(instance)):
        raise RefusedError(f"its {cls.__name__} lacks the fields {[field.name for field in missing]}")
    return instance


class _Builder:
    def __init__(self) -> None:
        self.built: dict[Term, Any] = {}

    def value(self, part: Any) -> Any:
        if isinstance(part, Global):
            cls = _TYPES.get(_canonical(part.name)) or classes.find(part.name)
            if cls is None:
                raise RefusedError(f"it refers to {part.name}, which is not a registered class")
            return cls
        if not isinstance(part, Term):
            return part
        if part not in self.built:
            self.built[part] = self.call(part) if part.head else self.container(part)
        return self.built[part]

    def container(self, term: Term) -> Any:
        if term.state:
            raise ValueError(f"a {term.kind} is given attributes")
        items = [self.value(item) for item in term.items]
        return dict(_pairs(items)) if term.kind == "dict" else SEQUENCES[term.kind](items)

    def call(self, term: Term) -> Any:
        target, packed = term.head
        name = _canonical(target.name)
        if name not in _CALLS and name not in _SPECIAL:
            # Refuse an unknown class by its own name, and not by that of something inside it.
            self.value(target)
        arguments, states = self.value(packed), [self.value(state) for state in term.state]
        if type(arguments) is not tuple:
            raise TypeError(f"{name} is called without a tuple of arguments")
        if name == "collections.OrderedDict" and not arguments and not states:
            return OrderedDict(_pairs([self.value(item) for item in term.items]))
        if term.items:
            raise RefusedError(f"it adds items to a {name}")
        if name in _CALLS and not states:
            return _CALLS[name](*arguments)
        if name == "numpy.dtype":
            return _dtype(arguments[0], *states)
        if name == "numpy._core.multiarray._reconstruct":
            ((_, shape, dtype, is_fortran, data),) = states
            if arguments[0] is np.ndarray:
                return _array(data, dtype, shape, "F" if is_fortran else "C")
        elif name == "copyreg._reconstructor" and classes.is_registered(arguments[0]):
            return _instance(arguments[0], arguments[2] or (), states)
        elif name == "builtins.getattr" and isinstance(arguments[0], enum.EnumType):
            return arguments[0][arguments[1]]
        elif (cls := classes.find(target.name)) is not None:
            if term.kind == "new":
                return _instance(cls, arguments, states)
            if issubclass(cls, enum.Enum) and len(arguments) == 1:
                return cls(arguments[0])
        raise RefusedError(f"it calls {name}")


def _decode(data: bytes, place: str, build: Callable[[Any], Any]) -> Any:
    try:
        with warnings.catch_warnings():
            # Damaged escapes and dtype codes draw warnings from the parsers, on top of the error below.
            warnings.simplefilter("ignore")
            return build(parse_pickle(data))
    except RefusedError as refusal:
        raise UnsupportedError(
            f"The pickle in {place} was not loaded, because {refusal}. Register the class with "
            "objects.register or, if you trust the file to run code, pass allow_pickle=True."
        ) from None
    except Exception as error:
        raise DamagedError(
            f"The pickle in {place} is damaged ({error!r:.200}). Restore the file from a copy."
        ) from error


def loads(data: bytes, place: str) -> Any:
    """Return the value of a pickle, importing nothing and calling only the constructors listed here.

    Raises `UnsupportedError` if it needs more than that, and `DamagedError` if it makes no sense.
    """
    return _decode(data, place, _Builder().value)


def pickled_class_name(data: bytes, place: str) -> str:
    """Return the qualified name of the class that a pickle refers to."""
    return str(_decode(data, place, lambda reference: reference.name))
