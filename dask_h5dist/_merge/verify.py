"""Checking a merged file before a call reports it as its result."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from dask_h5dist._hdf5.attrs import Encoded
from dask_h5dist._io import storage
from dask_h5dist._model.attributes import attr_label, same_attr
from dask_h5dist._model.design import Column, default_partition_size
from dask_h5dist._model.dtypes import is_text
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.values import same_values
from dask_h5dist._read.reader import piece_flags, read_rows
from dask_h5dist._read.verify import check_piece
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.master import read_master
from dask_h5dist._store.metadata import metadata_of, read_all_attrs
from dask_h5dist.errors import DamagedError, ExistsError, H5DistError

Check = Callable[[], None]


def merged_file(out: Path) -> Master | None:
    with suppress(H5DistError):
        if storage.is_file(out) and (master := read_master(out)) and master.manifest.merged:
            return master
    return None


def is_made_from(result: Master, fingerprint: str | None) -> bool:
    return bool(result.manifest.merged and result.manifest.merged["fingerprint"] == fingerprint)


def first_missing(copy: Master, original: Master) -> str | None:
    """The first attribute or added node of `original` that `copy` lacks or has differently, as a phrase."""
    if nodes := set(additions_of(original)).difference(additions_of(copy)):
        return repr(min(nodes))
    found = read_all_attrs(copy)
    for owner, attrs in read_all_attrs(original).items():
        for name, value in attrs.items():
            # Other tools do not know where the values that are kept as trees belong.
            if not isinstance(value, Encoded) and not same_attr(found.get(owner, {}).get(name), value):
                return f"the attribute {attr_label(owner, name)}"
    return None


def _check_metadata(path: Path) -> None:
    metadata_of(open_master(path))


def _differs(path: str | Path, what: str) -> ExistsError:
    return ExistsError(
        f"{path} exists, and its {what} differ from the store's; pass overwrite=True to replace it, or "
        "choose another name."
    )


def _compare_metadata(copy: Path, original: Path) -> None:
    master = open_master(original)
    found, expected = metadata_of(open_master(copy)), metadata_of(master)
    if expected.ids is not None and (found.ids is None or not same_values(found.ids, expected.ids)):
        raise _differs(copy, f"IDs in {master.schema.dim!r}")
    for name, values in expected.statics.items():
        if name not in found.statics or not same_values(found.statics[name], values):
            raise _differs(copy, f"values of {name!r}")


def _compare_flags(copy: Piece, original: Piece) -> None:
    found, expected = piece_flags(copy), piece_flags(original)
    if expected is not None and (found is None or (found != expected).any()):
        raise _differs(copy.path, f"flags of rows {copy.start}:{copy.stop}")


def _compare_rows(copy: Piece, original: Piece, skip_damaged: bool) -> None:
    """Comparing also finds what a checksum cannot: a zeroed chunk, or a value that somebody edited."""
    dtype, shape = copy.spec.dtype, copy.shape
    sources = [Source(shape, dtype, [piece]) for piece in (copy, original)]
    step = default_partition_size(Column(dtype, shape[1:]).row_bytes)
    for start in range(copy.start, copy.stop, step):
        rows = range(start, min(start + step, copy.stop))
        try:
            if not same_values(*(read_rows(source, rows) for source in sources)):
                raise _differs(copy.path, f"rows {rows.start}:{rows.stop} of {copy.spec.dataset!r}")
        except DamagedError:
            # Other tools do not update the checksums of strings, so there an edit looks like damage.
            if not skip_damaged or is_text(dtype):
                raise


def checks_of(result: Master) -> list[Check]:
    """Independent checks that together read all of a merged file."""
    pieces = (piece for name in result.schema.variables for piece in result.pieces(name))
    return [partial(_check_metadata, result.path), *(partial(check_piece, p, "values") for p in pieces)]


def comparisons_of(result: Master, store: Master, *, skip_damaged: bool = False) -> list[Check]:
    """Independent checks that a merged file has the store's IDs, static variables, flags and rows."""
    checks: list[Check] = [partial(_compare_metadata, result.path, store.path)]
    for name in result.schema.variables:
        pairs = list(zip(result.pieces(name), store.pieces(name), strict=True))
        checks += [partial(_compare_rows, *pair, skip_damaged) for pair in pairs]
        if name == result.schema.first:
            checks += [partial(_compare_flags, *pair) for pair in pairs]
    return checks


def holds_no_edits(result: Master, store: Master) -> bool:
    """Whether replacing a merged file of this very store loses nothing. Other values raise `ExistsError`."""
    if first_missing(store, result):
        return False
    try:
        for compare in comparisons_of(result, store, skip_damaged=True):
            compare()
    except DamagedError:  # It may be, or hide, an edit.
        return False
    return True
