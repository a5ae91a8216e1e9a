"""Checking a merged file before a call reports it as its result."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from dask_h5dist._hdf5.attrs import Encoded
from dask_h5dist._hdf5.index import read_index, stamp_of
from dask_h5dist._hdf5.open import translate_damage
from dask_h5dist._io import storage
from dask_h5dist._merge.flags import flags_of, same_runs
from dask_h5dist._merge.parts import partitioned, region_of
from dask_h5dist._merge.shares import read_box, slabs
from dask_h5dist._model.attributes import attr_label, same_attr
from dask_h5dist._model.dtypes import memory_itemsize, varies_in_length
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.tree import tree_of
from dask_h5dist._model.values import same_values
from dask_h5dist._read.verify import check_piece, check_structures
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.master import read_master
from dask_h5dist._store.metadata import metadata_of, read_all_attrs
from dask_h5dist._store.versions import at_version
from dask_h5dist.errors import DamagedError, ExistsError, FormatError

Check = Callable[[], None]


def merged_file(out: Path) -> Master | None:
    with suppress(DamagedError, FormatError):
        if storage.is_file(out) and (master := read_master(out)) and master.manifest.merged:
            return master
    return None


def is_made_from(result: Master, store: Master, fingerprint: str | None) -> bool:
    """Whether a merged file was made from this version. One of format 1 does not say from which."""
    version = stamp_of(result.path).get("version", store.manifest.version)
    is_alike = version == store.manifest.version and tree_of(result.manifest) == tree_of(store.manifest)
    return bool(is_alike and result.manifest.merged and result.manifest.merged["fingerprint"] == fingerprint)


def first_missing(copy: Master, original: Master) -> str | None:
    """The first attribute or added node of `original` that `copy` lacks or has differently, as a phrase."""
    if nodes := set(additions_of(original)).difference(additions_of(copy)):
        return repr(min(nodes))
    for group in original.groups_within():
        found = read_all_attrs(copy.at(group.group_path))
        for owner, attrs in read_all_attrs(group).items():
            for name, value in attrs.items():
                # Other tools do not know where the values that are kept as trees belong.
                if not isinstance(value, Encoded) and not same_attr(found.get(owner, {}).get(name), value):
                    return f"the attribute {attr_label(group.full_name(owner).rstrip('/'), name)}"
    return None


def check_metadata(path: Path) -> None:
    with (
        translate_damage(lambda error: f"{path} is damaged: {error}. Restore it."),
        storage.open_blob(path) as blob,
    ):
        if index := read_index(blob, path):
            check_structures(blob, index)
    for group in open_master(path).groups_within():
        metadata_of(group)


def _differs(path: str | Path, what: str) -> ExistsError:
    return ExistsError(
        f"{path} exists, and its {what} differ from the store's; pass overwrite=True to replace it, or "
        "choose another name."
    )


def _compare_metadata(copy: Path, original: Path, version: str) -> None:
    result = open_master(copy)
    for group in at_version(open_master(original), version).groups_within():
        own = result.at(group.group_path)
        found, expected = metadata_of(own), metadata_of(group)
        if expected.ids is not None and (found.ids is None or not same_values(found.ids, expected.ids)):
            raise _differs(copy, f"IDs in {group.full_name(group.schema.dim)!r}")
        for name, values in expected.statics.items():
            if name not in found.statics or not same_values(found.statics[name], values):
                raise _differs(copy, f"values of {group.full_name(name)!r}")
        if not same_runs(flags_of(own), flags_of(group)):
            raise _differs(copy, f"flags in {group.full_name(group.schema.flags)!r}")


def _compare_rows(copy: Piece, original: Piece, skip_damaged: bool) -> None:
    """Comparing also finds what a checksum cannot: a zeroed chunk, or a value that somebody edited."""
    dtype = copy.spec.dtype
    sources = [Source(copy.shape, dtype, [piece]) for piece in (copy, original)]
    for cells in slabs(region_of(copy), memory_itemsize(dtype)):
        try:
            # The flags are compared with the metadata.
            if not same_values(*(read_box(source, cells, unwritten=True) for source in sources)):
                rows = cells[copy.spec.lead_axis]
                raise _differs(copy.path, f"rows {rows.start}:{rows.stop} of {copy.spec.dataset!r}")
        except DamagedError:
            # Other tools do not update the checksums of strings, so there an edit looks like damage.
            if not skip_damaged or varies_in_length(dtype):
                raise


def checks_of(result: Master) -> list[Check]:
    """Independent checks that together read all of a merged file."""
    pieces = (piece for group, name in partitioned(result) for piece in group.pieces(name))
    return [partial(check_metadata, result.path), *(partial(check_piece, p, "values") for p in pieces)]


def comparisons_of(result: Master, store: Master, *, skip_damaged: bool = False) -> list[Check]:
    """Independent checks that a merged file has the store's IDs, static variables, flags and rows."""
    checks: list[Check] = [partial(_compare_metadata, result.path, store.path, store.manifest.version)]
    for group, name in partitioned(result):
        pairs = zip(group.pieces(name), store.at(group.group_path).pieces(name), strict=True)
        checks += [partial(_compare_rows, *pair, skip_damaged) for pair in pairs]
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
