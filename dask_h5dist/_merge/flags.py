"""The flags of a merged file. They are handled as runs, so that no step holds a flag for every row."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dask_h5dist._hdf5.datasets import write_text
from dask_h5dist._hdf5.flags import FLAG_RUN, FlagRuns, create_flags, same_flag
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Piece
from dask_h5dist._model.values import UNWRITTEN, WRITTEN
from dask_h5dist._read.pieces import open_piece
from dask_h5dist.errors import FlagError, UnwrittenError

_BAND = 1 << 16  # Rows whose flags are written together.


class PlacedRuns(NamedTuple):
    """The flags of the rows from `start` on."""

    start: int
    flags: FlagRuns


def _runs(words: list[str], stops: Array, numbers: Array) -> FlagRuns:
    """Runs in their one shortest form, from stretches that each have the number of a word."""
    is_last = np.append(numbers[1:] != numbers[:-1], True)
    used, numbers = np.unique(np.array(words)[numbers[is_last]], return_inverse=True)
    return FlagRuns(used.tolist(), np.rec.fromarrays([stops[is_last], numbers], FLAG_RUN).view(np.ndarray))


def _clipped(flags: FlagRuns, rows: range) -> FlagRuns:
    if len(rows) == len(flags):
        return flags
    first, last = flags.runs["stop"].searchsorted([rows.start, rows.stop - 1], "right")
    runs = flags.runs[first : last + 1]
    return _runs(flags.words, np.minimum(runs["stop"], rows.stop) - rows.start, runs["word"])


def runs_of(piece: Piece) -> PlacedRuns:
    """The flags of a piece's rows. A static variable in a merged file has none, and counts as written."""
    with open_piece(piece) as opened:
        if opened is not None and opened.contents.flags is not None:
            flags = _clipped(opened.contents.flags, piece.cells[piece.spec.lead_axis])
        else:
            flags = FlagRuns.of(same_flag(UNWRITTEN if opened is None else WRITTEN, len(piece.rows)))
    return PlacedRuns(piece.rows.start, flags)


def combined(parts: Iterable[PlacedRuns], rows: int) -> FlagRuns:
    """The flags of rows that may each lie in several partitions, by the rule of `row_flags`."""
    marked = [part for part in parts if part.flags.words != [WRITTEN]]
    if not marked:
        return FlagRuns.of(same_flag(WRITTEN, rows))
    own_stops = [start + flags.runs["stop"] for start, flags in marked]
    edges = np.unique(np.concatenate([[0, rows], [part.start for part in marked], *own_stops]))
    words, numbers = {WRITTEN: 0, UNWRITTEN: 1}, np.zeros(len(edges) - 1, np.uint32)
    for (start, flags), stops in zip(marked, own_stops, strict=True):
        low, high = edges.searchsorted([start, stops[-1]])
        known = np.array([words.setdefault(word, len(words)) for word in flags.words], np.uint32)
        own = known[flags.runs["word"][stops.searchsorted(edges[low:high], "right")]]
        np.copyto(numbers[low:high], own, where=(numbers[low:high] == 0) | (own == words[UNWRITTEN]))
    return _runs(list(words), edges[1:], numbers)


def flags_of(group: Master) -> FlagRuns:
    return combined(map(runs_of, group.flag_pieces()), group.rows)


def same_runs(a: FlagRuns, b: FlagRuns) -> bool:
    """For results of `combined`."""
    return a.words == b.words and np.array_equal(a.runs, b.runs)


def check_flags(path: str | Path, placed: PlacedRuns, required: str | None) -> None:
    """Refuse rows that may not be merged."""
    start, flags = placed
    where, numbers = f"{path} (rows {start}:{start + len(flags)})", flags.runs["word"]

    def first_row(run: int) -> int:
        return start + (int(flags.runs["stop"][run - 1]) if run else 0)

    if UNWRITTEN in flags.words and required != UNWRITTEN:
        row = first_row(int(np.argmax(numbers == flags.words.index(UNWRITTEN))))
        raise UnwrittenError(
            f"{where}: row {row} is unwritten. Finish the job, for example with store(..., mode='resume'), "
            "and merge again."
        )
    if required is not None and set(flags.words) - {required}:
        run = int(np.argmax(np.array([word != required for word in flags.words])[numbers]))
        found = flags.words[numbers[run]]
        raise FlagError(f"{where}: row {first_row(run)} has the flag {found!r}; expected {required!r}.")


def write_runs(file: NewFile, name: str, flags: FlagRuns) -> None:
    """Write the dataset of flags, and enter it into the index.

    Unless all are equal, each row gets its string. HDF5 cannot read the fill value of strings from an absent
    chunk unless the file is open for writing, and it frees a string that rows share when one is edited.
    """
    rows = len(flags)
    dataset = create_flags(file.h5, name, rows, flags.words[0] if len(flags.words) == 1 else None)
    if len(flags.words) > 1:
        words = np.array([word.encode() for word in flags.words], object)
        stops, numbers = np.ascontiguousarray(flags.runs["stop"]), flags.runs["word"]
        for start in range(0, rows, _BAND):
            runs = stops.searchsorted(np.arange(start, min(start + _BAND, rows)), "right")
            write_text(dataset, words[numbers[runs]], start)
    flags.add_to(file.index, name)
