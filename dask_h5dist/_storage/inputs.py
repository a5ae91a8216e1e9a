"""From whatever path a user reads to the pieces of one array."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._hdf5.links import anchored
from dask_h5dist._model.dtypes import DType, is_text
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import natural_key
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._storage.folders import (
    check_matched_masters,
    check_only_store,
    files_in_folder,
    refuse_partitions,
    report_skipped,
)
from dask_h5dist._storage.folders import path_of as path_of
from dask_h5dist._storage.meaning import warn_of_mixed_meanings
from dask_h5dist._storage.ordinary import ordinary_source
from dask_h5dist._store.external_edits import is_edited
from dask_h5dist._store.locate import absolute, edited_master, find_master
from dask_h5dist.errors import ArgumentError, NotFoundError


def list_inputs(given: Any) -> list[Path | Master]:
    """The stores and ordinary files that a path, glob, folder or list stands for, in order."""
    if isinstance(given, list | tuple):
        if not given:
            raise ArgumentError("The list of files is empty; expected at least one path.")
        return _refuse_repeats([entry for item in given for entry in list_inputs(item)])
    path = absolute(given)
    if master := find_master(given):
        if path.is_dir():
            check_only_store(path, master)
        return [master]
    if edited := edited_master(given):
        return [edited]
    if path.is_file():
        return [anchored(os.path.expanduser(os.fsdecode(given)).rstrip("/"))]
    # A name that exists is always taken literally.
    pattern = None if path.is_dir() else as_pattern(os.path.expanduser(os.fsdecode(given)))
    names = files_in_folder(path) if pattern is None else glob.glob(pattern, recursive=True)
    if not names:
        raise NotFoundError(f"No store or HDF5 file is at {path}; check the path.")
    found: list[Path | Master] = []
    skipped = []
    for name in sorted(names, key=natural_key):
        if not os.path.exists(name):
            raise NotFoundError(f"{name} is a link to a file that is missing; restore it or remove the link.")
        if master := find_master(name):
            found.append(master)
            if os.path.isdir(name):
                check_only_store(absolute(name), master)
        elif os.path.isfile(name):
            found.append(anchored(name))
        elif edited := edited_master(name):
            found.append(edited)
        else:
            skipped.append(name)
    if not found:
        raise NotFoundError(f"{path} matches only folders, and none of them is a store.")
    refuse_partitions(_refuse_repeats(found), path)
    if pattern is not None:
        check_matched_masters(pattern, found)
        report_skipped(skipped, names, path)
    return found


def as_pattern(text: str) -> str:
    """Escape the leading folders that exist, whose names may contain brackets."""
    head = os.path.dirname(text)
    while head and not os.path.isdir(head):
        head = os.path.dirname(head)
    return glob.escape(head) + text[len(head) :]


def _refuse_repeats(inputs: list[Path | Master]) -> list[Path | Master]:
    paths = {entry.path if isinstance(entry, Master) else entry.resolve() for entry in inputs}
    for master in inputs:
        if isinstance(master, Master) and len(inputs) > 1:
            for name in master.manifest.files:
                if name and (path := master.path.with_name(name)) in paths and path != master.path:
                    raise ArgumentError(
                        f"Both {master.path} and its partition {name} are among the inputs, which would "
                        "repeat its rows; give the store alone."
                    )
    return inputs


def source_of(entry: Path | Master, name: str | None) -> Source:
    if not isinstance(entry, Master):
        return ordinary_source(entry, name)
    schema = entry.manifest.schema
    name = name and name.removeprefix("/")
    known = name is None or name in schema.variables or name in schema.statics or name == schema.dim
    if not known and (entry.manifest.merged or name == schema.flags):
        return ordinary_source(entry.path, name)
    source = entry.source(name)
    if is_text(source.dtype) and is_edited(entry):  # Our checksums of its strings may be out of date.
        pieces = [piece._replace(tag="") for piece in source.pieces]
        return Source(source.shape, source.dtype, pieces, chunks=source.chunks, bounds=source.bounds)
    return source


def _meaning(dtype: DType) -> object:
    """What NumPy leaves out when it compares types: an enum's members, and what objects stand for."""
    if dtype.names:
        return [_meaning(dtype[name].base) for name in dtype.names]
    marks = dict(dtype.metadata or {})
    marks.pop("h5py_encoding", None)
    return {"vlen": bytes} if marks.get("vlen") is str else marks


def _common_dtype(a: DType, b: DType) -> DType | None:
    if _meaning(a) != _meaning(b):
        return None
    if a == b or (b.kind != "T" and a == b.newbyteorder()):
        return a
    return np.promote_types(a, b) if a.kind == b.kind and a.kind in "SU" else None


def _shown(dtype: DType) -> str:
    return f"{dtype} {dict(dtype.metadata)}" if dtype.metadata else str(dtype)


def _moved(piece: Piece, rows: int) -> Piece:
    box = piece.box
    if box:
        first = box.region[0]
        first = (
            range(first.start + rows, first.stop + rows, first.step)
            if isinstance(first, range)
            else first + rows
        )
        box = box._replace(region=(first, *box.region[1:]))
    return piece._replace(start=piece.start + rows, stop=piece.stop + rows, box=box)


def concatenate(sources: Sequence[Source], labels: Sequence[object]) -> Source:
    """Join sources on axis 0. `labels` are what errors call them."""
    first = sources[0]
    if len(sources) == 1:
        return first
    pieces: list[Piece] = []
    dtype, bounds, gaps = first.dtype, [0], []
    for source, label in zip(sources, labels, strict=True):
        common = _common_dtype(dtype, source.dtype)
        if not source.shape or source.shape[1:] != first.shape[1:] or common is None:
            raise ArgumentError(
                f"{label} has shape {source.shape} and dtype {_shown(source.dtype)}, so it cannot be joined "
                f"on axis 0 with {labels[0]}, which has {first.shape} and {_shown(first.dtype)}."
            )
        dtype, start = common, bounds[-1]
        pieces += [_moved(piece, start) for piece in source.pieces if piece.stop > piece.start]
        gaps += [(start + low, start + high, fill) for low, high, fill in source.gaps]
        bounds += [start + stop for stop in (source.bounds or (0, source.shape[0]))[1:] if stop]
    stores = all(source.bounds for source in sources)
    shape = (bounds[-1], *first.shape[1:])
    overlaps = any(source.overlaps for source in sources)
    return Source(
        shape,
        dtype,
        pieces,
        gaps=gaps,
        overlaps=overlaps,
        chunks=first.chunks,
        bounds=bounds if stores else None,
    )


def check_dataset_name(name: Any) -> None:
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"name={name!r}; expected the name of a variable or dataset.")


def open_source(given: Any, name: str | None = None) -> Source:
    """One array from anything that `load` accepts."""
    check_dataset_name(name)
    inputs = list_inputs(given)
    sources = [source_of(inputs[0], name)]
    if name is None and len(inputs) > 1 and not isinstance(inputs[0], Master) and not sources[0].gaps:
        # A file that holds some other dataset alone is a misfit, not more of the same.
        name = next(
            (piece.contract.dataset for piece in sources[0].pieces if piece.path == str(inputs[0])), None
        )
    sources += [source_of(entry, name) for entry in inputs[1:]]
    source = concatenate(sources, [path_of(entry) for entry in inputs])
    warn_of_mixed_meanings(inputs, [name])
    return source
