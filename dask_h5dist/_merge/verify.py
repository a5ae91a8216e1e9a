"""Checking a merged file before a call reports it as its result."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from dask_h5dist._hdf5.attrs import Encoded
from dask_h5dist._model.attributes import attr_label, same_attr
from dask_h5dist._model.design import Column, default_partition_size
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.values import same_values
from dask_h5dist._read.reader import read_rows
from dask_h5dist._read.verify import check_piece
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.metadata import metadata_of, read_all_attrs
from dask_h5dist.errors import ExistsError


def lacking(copy: Master, original: Master) -> str | None:
    """The first attribute or added node of `original` that `copy` does not have alike, as a phrase."""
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


def _compare(copy: Piece, original: Piece) -> None:
    """Comparing also finds what a checksum cannot: a zeroed chunk, or a value that somebody edited."""
    dtype, shape = copy.spec.dtype, copy.shape
    sources = [Source(shape, dtype, [piece]) for piece in (copy, original)]
    step = default_partition_size(Column(dtype, shape[1:]).row_bytes)
    for start in range(copy.start, copy.stop, step):
        rows = range(start, min(start + step, copy.stop))
        if not same_values(*(read_rows(source, rows) for source in sources)):
            raise ExistsError(
                f"{copy.path} exists, and its rows {rows.start}:{rows.stop} of {copy.spec.dataset!r} "
                "differ from the store's; pass overwrite=True to replace it, or choose another name."
            )


def checks_of(result: Master, store: Master | None = None) -> list[Callable[[], None]]:
    """Independent checks that together read all of a merged file, and compare it with `store` if given."""
    checks: list[Callable[[], None]] = [partial(_check_metadata, result.path)]
    for name in result.manifest.schema.variables:
        if store is None:
            checks += [partial(check_piece, piece, "values") for piece in result.pieces(name)]
        else:
            pairs = zip(result.pieces(name), store.pieces(name), strict=True)
            checks += [partial(_compare, *pair) for pair in pairs]
    return checks
