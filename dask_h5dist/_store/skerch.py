"""Recognising skerch's datasets, which have no manifest: we make one from what is there."""

import math
import os
import re
from pathlib import Path
from typing import Any

from dask_h5dist._hdf5.flags import has_flags
from dask_h5dist._hdf5.open import open_by_path
from dask_h5dist._hdf5.remote import refuse_growing
from dask_h5dist._model.chunking import choose_chunks
from dask_h5dist._model.manifest import MAX_PARTITIONS, NO_REVISION, ROOT_GROUP, SKERCH, Manifest, row_group
from dask_h5dist._model.names import DEFAULT_DIM, Template
from dask_h5dist._model.schema import Schema, Variable
from dask_h5dist.errors import DamagedError


def _template(name: str) -> Template:
    before, found, after = name.replace("{}", "")[-150:].rpartition("ALL")
    return Template(f"{before}{{}}{after}" if found else f"{after}_{{}}")


def _partitions(data: Any) -> list[tuple[int, int, str]] | None:
    """Start, stop and file of each mapping, if they are whole datasets laid end to end on axis 0."""
    found = []
    for mapping in data.virtual_sources():
        name, space = mapping.file_name.replace("%%", "%"), mapping.vspace
        if mapping.dset_name.lstrip("/") != "data" or name != os.path.basename(name) or name == ".":
            return None
        if not space.get_select_npoints():
            return None
        low, high = space.get_select_bounds()
        extent = tuple(last + 1 - first for first, last in zip(low, high, strict=True))
        # Its older releases have a file per row, whose dataset lacks axis 0, and names without a range.
        if extent[1:] != data.shape[1:] or not re.search(f"0{low[0]}-0+{high[0] + 1}", name):
            return None
        if space.get_select_npoints() != math.prod(extent):
            return None
        found.append((low[0], high[0] + 1, name))
    found.sort()
    whole = [0, *(stop for _, stop, _ in found)] == [*(start for start, _, _ in found), len(data)]
    return found if whole else None


def _refuse_interrupted_merge(path: Path, data: Any, flags: Any) -> None:
    """skerch's merge grows its output part by part, so one that failed leaves a valid, shorter array."""
    planned = data.maxshape[0]
    grown = data.chunks and data.chunks[1:] == data.shape[1:] and flags.chunks == data.chunks[:1]
    grown = grown and data.compression and data.compression == flags.compression
    if grown and planned and flags.maxshape == (planned,) and (rows := min(len(data), len(flags))) < planned:
        raise DamagedError(
            f"{path} has {rows} of its {planned} rows: a merge by skerch stopped halfway. Merge again, or "
            "take these rows with h5py and the rest from the parts that remain."
        )


def skerch_manifest(path: Path) -> Manifest | None:
    """The manifest of skerch's index or merged file; None for any other file."""
    with open_by_path(path) as file:
        if not has_flags(file):
            return None
        data, flags = file["data"], file["flags"]
        for dataset in (data, flags):
            refuse_growing(file, dataset)
        if not data.shape or data.dtype.kind not in "biufc":
            return None
        _refuse_interrupted_merge(path, data, flags)
        if len(data) != len(flags):
            return None
        merged: Any = None
        if data.is_virtual:
            partitions = _partitions(data) if data.maxshape == data.shape else None
            if not partitions:
                return None
            compression = "lzf"  # Its default; the index does not say.
        else:
            size = data.chunks[0] if data.chunks else 0
            if data.chunks != (size, *data.shape[1:]) or flags.chunks != (size,):
                return None
            if len(data) > size * MAX_PARTITIONS or len(data.attrs) or len(flags.attrs):
                return None
            partitions = [(start, min(start + size, len(data)), "") for start in range(0, len(data), size)]
            merged = {"job": SKERCH, "source": "", "fingerprint": ""}
            compression = data.compression if data.compression in ("lzf", None) else "gzip"
        row, dtype = data.shape[1:], data.dtype
    bounds = [0, *(stop for _, stop, _ in partitions)]
    dims = tuple(f"dim_{axis}" for axis in range(len(row)))
    variable = Variable(dtype, row, dims, choose_chunks(row, dtype.itemsize, bounds))
    schema = Schema({"data": variable}, DEFAULT_DIM, compression)
    group = row_group(schema, bounds, [name for _, _, name in partitions], [""] * len(partitions))
    return Manifest(
        store=SKERCH,
        template=_template(path.name),
        groups={ROOT_GROUP: group},
        sealed=True,
        lineage=SKERCH,
        version=NO_REVISION,
        revision=NO_REVISION,
        merged=merged,
    )
