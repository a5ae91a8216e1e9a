"""Strategies for the single values of Python and its standard library."""

import datetime as dt
import decimal
import fractions
import json
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from dask_h5dist._objects.datasets import create_with_checksums
from dask_h5dist._objects.nodes import text_attribute, unsupported, where
from dask_h5dist._objects.strategies import Builtin, OfType
from dask_h5dist.errors import UnsupportedError


def fits_hdf5_string(text: str) -> bool:
    """Whether an HDF5 string can hold the text: it ends at a NUL, and UTF-8 has no lone surrogates."""
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


def write_bytes_node(group: h5py.Group, name: str, data: bytes | bytearray) -> h5py.Dataset:
    return create_with_checksums(group, name, np.frombuffer(data, np.uint8))


def read_bytes_node(node: h5py.Dataset) -> bytes:
    if node.dtype != np.uint8:
        raise TypeError(f"expected bytes, found {node.dtype}")
    return bytes(node[...].tobytes())


def write_text_node(group: h5py.Group, name: str, text: str) -> h5py.Dataset:
    if fits_hdf5_string(text):
        return group.create_dataset(name, data=text, dtype=h5py.string_dtype())
    return write_bytes_node(group, name, text.encode("utf-8", "surrogatepass"))


def read_text_node(node: h5py.Dataset) -> str:
    data: bytes = node[()] if node.shape == () else read_bytes_node(node)
    return data.decode("utf-8", "surrogatepass")


class Nothing(Builtin):
    name = "none"
    types = (type(None),)

    def write(self, group: h5py.Group, name: str, value: None) -> None:
        # Not a null dataspace: netCDF refuses a whole file that has one, and a store's attrs may hold None.
        group.create_dataset(name, shape=(0,), dtype="u1")

    def read(self, node: h5py.Dataset) -> None:
        if node.shape != (0,):
            raise ValueError("None is marked on a dataset that holds data")


class Number(OfType):
    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        if type(value) is int and not -(2**63) <= value < 2**63:
            # Python limits the length of decimal conversions, but not of hexadecimal ones.
            write_text_node(group, name, hex(value))
        else:
            group.create_dataset(name, data=value)

    def read(self, node: h5py.Dataset) -> Any:
        stored = node[()]
        value = int(stored, 16) if isinstance(stored, bytes) else stored.item()
        if type(value) not in self.types:
            raise TypeError(f"expected {self.name}, found {node.dtype}")
        return value


class Binary(OfType):
    def write(self, group: h5py.Group, name: str, value: bytes) -> None:
        write_bytes_node(group, name, value)

    def read(self, node: h5py.Dataset) -> Any:
        return self.cls(read_bytes_node(node))


class Textual(Builtin):
    """A type that has an exact text form."""

    def __init__(
        self,
        name: str,
        cls: type,
        show: Callable[[Any], str] = str,
        parse: Callable[[str], Any] | None = None,
    ) -> None:
        self.name, self.types = name, (cls,)
        self.show, self.parse = show, parse or cls

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        write_text_node(group, name, self.show(value))

    def read(self, node: h5py.Dataset) -> Any:
        return self.parse(read_text_node(node))


class Clock(OfType):
    """A time or datetime: ISO 8601 wall-clock text, with the zone and the fold beside it."""

    def write(self, group: h5py.Group, name: str, value: dt.datetime | dt.time) -> None:
        node = write_text_node(group, name, value.replace(tzinfo=None).isoformat())
        zone = value.tzinfo
        if type(zone) is dt.timezone:
            offset = zone.utcoffset(None)
            node.attrs["utc_offset_us"] = offset // dt.timedelta(microseconds=1)
            if zone.tzname(None) != dt.timezone(offset).tzname(None):
                node.attrs["zone_label"] = zone.tzname(None)
        elif type(zone) is zoneinfo.ZoneInfo and zone.key is not None:
            node.attrs["zone"] = zone.key
        elif zone is not None:
            raise unsupported(
                f"its time zone {zone!r} is unknown. Use datetime.timezone or zoneinfo.ZoneInfo."
            )
        if value.fold:
            node.attrs["fold"] = 1

    def read(self, node: h5py.Dataset) -> dt.datetime | dt.time:
        value: dt.datetime | dt.time = self.cls.fromisoformat(read_text_node(node))
        return value.replace(tzinfo=self._zone(node), fold=int(node.attrs.get("fold", 0)))

    @staticmethod
    def _zone(node: h5py.Dataset) -> dt.tzinfo | None:
        if (key := text_attribute(node, "zone")) is not None:
            try:
                return zoneinfo.ZoneInfo(key)
            except zoneinfo.ZoneInfoNotFoundError as error:
                raise UnsupportedError(f"{where(node)} is in time zone {key!r}. Install tzdata.") from error
        if "utc_offset_us" not in node.attrs:
            return None
        offset = dt.timedelta(microseconds=int(node.attrs["utc_offset_us"]))
        label = text_attribute(node, "zone_label")
        return dt.timezone(offset) if label is None else dt.timezone(offset, label)


def _integers(name: str, cls: type, *parts: str) -> Textual:
    """The strategy for a type that is rebuilt from a few integer attributes."""
    return Textual(
        name,
        cls,
        lambda value: json.dumps({part: getattr(value, part) for part in parts}),
        lambda text: cls(*(json.loads(text)[part] for part in parts)),
    )


STRATEGIES = (
    Nothing(),
    *(Number(cls) for cls in (bool, int, float, complex)),
    Textual("str", str),
    Binary(bytes),
    Binary(bytearray),
    Textual("path", type(pathlib.Path())),
    Textual("posix_path", pathlib.PurePosixPath),
    Textual("windows_path", pathlib.PureWindowsPath),
    Clock(dt.datetime),
    Clock(dt.time),
    Textual("date", dt.date, dt.date.isoformat, dt.date.fromisoformat),
    _integers("timedelta", dt.timedelta, "days", "seconds", "microseconds"),
    _integers("range", range, "start", "stop", "step"),
    _integers("fraction", fractions.Fraction, "numerator", "denominator"),
    Textual("decimal", decimal.Decimal),
    Textual("uuid", uuid.UUID),
)
