"""The dataset of flags: a variable-length string per row, as skerch has it.

Where all rows have one flag, it is the dataset's fill value and takes no space or time per row.
"""

import zlib
from dataclasses import dataclass
from typing import Any, Self

import h5py
import numpy as np

from dask_h5dist._hdf5.datasets import create_dataset, write_text
from dask_h5dist._hdf5.index import FileIndex
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.values import UNWRITTEN

FLAG_RUN = np.dtype([("stop", "<i8"), ("word", "<u4")])
_TEXT = np.dtype("O")


def uniform_flag(flags: Array) -> str | None:
    if len(flags) and (flags.strides == (0,) or (flags == flags[0]).all()):
        return str(flags[0])
    return None


def same_flag(flag: str, rows: int) -> Array:
    return np.broadcast_to(np.array(flag), (rows,))


def _crc(flags: Array) -> int:
    return zlib.crc32("\0".join(flags.tolist()).encode())


def flag_notes(flags: Array) -> dict[str, Any]:
    """What a partition's header says of its flags, since HDF5's heap of strings has no checksum.

    If all rows are written there is no checksum, so that other tools may edit the flags.
    """
    word = uniform_flag(flags)
    return {"flag": word, "flags_crc": _crc(flags) if word is None and UNWRITTEN in flags else None}


@dataclass(frozen=True, slots=True, eq=False)
class FlagRuns:
    """The flags of many rows, as runs of equal ones. Slicing it gives an array."""

    words: list[str]
    runs: Array  # Of `FLAG_RUN`: the row at which each run stops, and the number of its word.

    @classmethod
    def of(cls, flags: Array) -> Self:
        if (word := uniform_flag(flags)) is not None or not len(flags):
            return cls([] if word is None else [word], np.array([(len(flags), 0)], FLAG_RUN))
        stops = np.append(np.flatnonzero(flags[1:] != flags[:-1]) + 1, len(flags))
        words, numbers = np.unique(flags[stops - 1], return_inverse=True)
        return cls(words.tolist(), np.rec.fromarrays([stops, numbers], FLAG_RUN).view(np.ndarray))

    def __len__(self) -> int:
        return int(self.runs["stop"][-1])

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        if start >= stop:
            return np.array([], str)
        if len(self.words) == 1:
            return same_flag(self.words[0], stop - start)
        first, last = self.runs["stop"].searchsorted([start, stop - 1], "right")
        runs = self.runs[first : last + 1]
        if len(runs) == 1:
            return same_flag(self.words[runs["word"][0]], stop - start)
        lengths = np.diff(np.minimum(runs["stop"], stop), prepend=start)
        return np.repeat(np.array(self.words)[runs["word"]], lengths)

    @property
    def unwritten(self) -> Array | None:
        """A mask of the unwritten rows, or None if there are none."""
        return unwritten_rows(self[:]) if UNWRITTEN in self.words else None

    def add_to(self, index: FileIndex, name: str) -> None:
        index.datasets[name] = {"words": self.words}
        index.sections[f"flags/{name}"] = self.runs.astype(FLAG_RUN).tobytes()

    @classmethod
    def in_index(cls, index: FileIndex, name: str) -> Self:
        return cls(index.datasets[name]["words"], np.frombuffer(index.sections[f"flags/{name}"], FLAG_RUN))


def create_flags(group: Any, name: str, rows: int, uniform: str | None) -> Any:
    return create_dataset(
        group, name, (rows,), _TEXT, fill=None if uniform is None else np.array(uniform, _TEXT)
    )


def write_flags(dataset: Any, flags: Array, start: int = 0) -> None:
    write_text(dataset, np.strings.encode(flags, "utf-8").astype(object), start)


def read_flags(file: Any, name: str, stamp: dict[str, Any]) -> Array:
    dataset = h5py.h5d.open(file.id, name.encode())
    (rows,) = dataset.shape
    allocated = dataset.get_storage_size() > 0
    if not allocated and stamp.get("flag"):
        return same_flag(stamp["flag"], rows)
    if not rows:
        return np.array([], str)
    raw = h5py.Dataset(dataset)[: rows if allocated else 1].tolist()
    distinct = set(raw)
    # HDF5 gives an empty string for a flag that was never set, or was zeroed. Our files set every flag.
    if stamp and b"" in distinct:
        raise ValueError("some of its flags have been erased")
    words = {word: word.decode(errors="replace") or UNWRITTEN for word in distinct}
    flags = same_flag(words[raw[0]], rows) if len(words) == 1 else np.array([words[word] for word in raw])
    # A file that had an index has been edited, and perhaps its flags too.
    if (
        (expected := stamp.get("flags_crc")) is not None
        and not stamp.get("indexed")
        and expected != _crc(flags)
    ):
        raise ValueError("the checksum of its flags is wrong")
    return flags


def unwritten_rows(flags: Array) -> Array | None:
    """A mask of the unwritten rows, or None if there are none."""
    if flags.strides == (0,):
        return np.broadcast_to(True, flags.shape) if len(flags) and flags[0] == UNWRITTEN else None
    mask: Array = flags == UNWRITTEN
    return mask if mask.any() else None


def has_flags(file: Any) -> bool:
    """Whether a file consists of skerch's two datasets."""
    if len(file) != 2 or not all(
        isinstance(file.get(n, getlink=True), h5py.HardLink) for n in ("data", "flags")
    ):
        return False
    data, flags = file["data"], file["flags"]
    if not (isinstance(data, h5py.Dataset) and isinstance(flags, h5py.Dataset)):
        return False
    return bool(flags.dtype.kind == "O" and h5py.check_string_dtype(flags.dtype) and flags.ndim == 1)
