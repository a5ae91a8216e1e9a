"""Several stores or files as one catalogue, joined along their rows."""

from collections.abc import Sequence
from dataclasses import replace

from dask_h5dist._inputs.concat import concatenate, same_arrays
from dask_h5dist._model.arguments import some
from dask_h5dist._model.attributes import ADVISORY, agree_on, attr_label, meaning_difference
from dask_h5dist._model.compatibility import check_root_attrs, decoding_difference
from dask_h5dist._model.warn import warn
from dask_h5dist._read.view import View
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist.errors import ArgumentError


def joined(catalogues: Sequence[Catalogue]) -> Catalogue:
    """Variables without rows must be equal in all of them. Attributes are those of the first."""
    first, *others = catalogues
    if not others:
        return first
    for other in others:
        if problem := _catalogue_mismatch(first, other):
            raise ArgumentError(
                f"{first.where} cannot be joined with {other.where}: it has {problem}. Leave variables out "
                "with drop_variables, or combine the files with xarray.open_mfdataset(engine='h5dist')."
            )
    check_root_attrs((catalogue.where, catalogue.attrs) for catalogue in catalogues)
    _warn_of_other_attrs(first, others)
    entries, labels = dict(first.entries), [catalogue.where for catalogue in catalogues]
    for name, entry in first.entries.items():
        if first.dim in entry.dims:
            source = concatenate([catalogue.entries[name].view.source for catalogue in catalogues], labels)
            entries[name] = replace(entry, view=View.of(source))
    flags = [catalogue.flags for catalogue in catalogues if catalogue.flags]
    return replace(
        first, entries=entries, flags=concatenate(flags, labels) if len(flags) == len(catalogues) else None
    )


def _warn_of_other_attrs(first: Catalogue, others: Sequence[Catalogue]) -> None:
    """Readers apply attributes such as `flag_meanings` and `valid_max` to all rows."""
    for other in others:
        differing = [
            attr_label(name, key)
            for name, entry in first.entries.items()
            for key in ADVISORY
            if key in entry.attrs
            and key in other.entries[name].attrs
            and not agree_on(key, entry.attrs, other.entries[name].attrs)
        ]
        if differing:
            warn(
                f"{other.where} differs from {first.where} in {some(differing)}. The attributes of the first "
                "apply to all rows; to keep each one's own, open them one by one."
            )
            return


def _catalogue_mismatch(first: Catalogue, other: Catalogue) -> str | None:
    if first.dim is None or first.dim != other.dim:
        return f"its rows along {first.dim!r}, not {other.dim!r}" if first.dim else "no rows"
    if first.entries.keys() != other.entries.keys():
        return f"the variables {list(first.entries)}, not {list(other.entries)}"
    for name, entry in first.entries.items():
        if problem := _entry_mismatch(entry, other.entries[name], first.dim):
            return f"{name!r} with {problem}"
    return None


def _entry_mismatch(a: Entry, b: Entry, dim: str) -> str | None:
    if a.dims != b.dims:
        return f"the dimensions {a.dims}, not {b.dims}"
    if dim in a.dims[1:]:
        return f"{dim!r} on another axis than 0"
    if (a.zone, getattr(a.convert, "keywords", None)) != (b.zone, getattr(b.convert, "keywords", None)):
        return "another calendar or time zone"
    if dim not in a.dims and not same_arrays(a.view.source, b.view.source):
        return f"other values, and without the dimension {dim!r}"
    problem = meaning_difference(a.attrs, b.attrs)
    return str(problem) if problem else decoding_difference(a.note, b.note)
