"""Our own metadata inside HDF5 files: versioned, checksummed JSON in attributes."""

import json
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._model.manifest import FEATURES, FORMAT_VERSION
from dask_h5dist._model.names import PRIVATE
from dask_h5dist.errors import FormatError


def encode_record(data: Any, version: int = FORMAT_VERSION) -> bytes:
    """The bytes `<format version> <CRC-32 of the JSON> <JSON>`."""
    text = json.dumps(data, separators=(",", ":")).encode()
    return b"%d %08x %s" % (version, zlib.crc32(text), text)


def write_record(node: Any, name: str, data: Any, version: int = 1) -> None:
    """Store `data` as an attribute. `version` is the oldest format whose readers understand it."""
    value = np.array(encode_record(data, version))
    kind = h5py.h5t.py_create(value.dtype)
    h5py.h5a.create(node.id, name.encode(), kind, h5py.h5s.create(h5py.h5s.SCALAR)).write(value, mtype=kind)


def read_record(node: Any, name: str, path: str | Path) -> Any:
    """The record `name` of a file or group, or None if it has none."""
    if not h5py.h5a.exists(node.id, name.encode()):
        return None
    attribute = h5py.h5a.open(node.id, name.encode())
    kind = attribute.get_type()
    if kind.get_class() == h5py.h5t.STRING and kind.is_variable_str():
        return None  # Another tool copied it along. Damage cannot do this: the type lies under a checksum.
    if kind.get_class() != h5py.h5t.STRING or attribute.shape != ():
        raise ValueError(f"its record {name!r} is not one string")
    value = np.empty((), f"S{kind.get_size()}")
    attribute.read(value, mtype=kind)
    return parse_record(value.item(), name, path)


def parse_record(raw: bytes, name: str, path: str | Path) -> Any:
    """The data in a record's bytes, if they are whole and this release can understand them."""
    version, _, rest = raw.partition(b" ")
    if int(version) > FORMAT_VERSION:
        raise FormatError(
            f"{path} is in format {int(version)}, and this release reads up to format {FORMAT_VERSION}; "
            "upgrade dask-h5dist."
        )
    checksum, _, text = rest.partition(b" ")
    if int(checksum, 16) != zlib.crc32(text):
        raise ValueError(f"the checksum of its record {name!r} is wrong")
    data = json.loads(text)
    if isinstance(data, dict) and "requires" in data:
        if missing := [feature for feature in data["requires"] if feature not in FEATURES]:
            raise FormatError(
                f"{path} requires the features {missing}, which this release lacks; upgrade dask-h5dist."
            )
        if not data["requires"]:
            del data["requires"]  # It is never written back, because version 0.1.0 would refuse it.
    return data


def is_netcdf_copy(file: Any) -> bool:
    """Whether a netCDF library made this file, so that any records of ours describe another."""
    return bool(h5py.h5a.exists(file.id, b"_NCProperties"))


def read_stamp(file: Any, path: str | Path) -> dict[str, Any]:
    """A partition's header, or the small summary of a master or merged file; empty for other files.

    All of them have a `tag`.
    """
    if is_netcdf_copy(file):
        return {}
    stamp = read_record(file, PRIVATE, path)
    if stamp is None and file.id.links.exists(PRIVATE.encode()):
        stamp = read_record(file[PRIVATE], "stamp", path)
    return stamp or {}
