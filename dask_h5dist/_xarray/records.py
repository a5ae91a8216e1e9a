"""Records as variables of their own, one for each field."""

from collections.abc import Iterator
from dataclasses import replace

from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.names import free_name
from dask_h5dist._xarray.catalogue import Catalogue


def _leaves(dtype: DType, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if dtype.base.names is None:
        yield path
    for name in dtype.base.names or ():
        yield from _leaves(dtype.base[name], (*path, name))


def split_records(catalogue: Catalogue) -> Catalogue:
    entries, attrs, alone = {}, dict(catalogue.attrs), len(catalogue.data) == 1
    taken = {*catalogue.entries, *catalogue.sizes}
    for name, entry in catalogue.entries.items():
        if entry.coord or entry.dtype.names is None:
            entries[name] = entry
            continue
        if alone:
            attrs |= entry.attrs
            taken.discard(name)
        for member in _leaves(entry.dtype):
            own = free_name("/".join(member if alone else (name, *member)), taken)
            field = replace(entry, member=member, attrs={} if alone else entry.attrs, encoding={})
            inner = [free_name(f"{own}_dim_{axis}", taken) for axis in range(field.empty.ndim - 1)]
            entries[own] = replace(field, dims=(*entry.dims, *inner))
            taken |= {own, *inner}
    return replace(catalogue, entries=entries, attrs=attrs)
