"""A group of datasets as a structure."""

import math
from collections.abc import Sequence
from typing import Any

from dask_h5dist._dask.aligned import cell_bytes, fit, in_blocks, parse_distaxes, stored_grain
from dask_h5dist._dask.block_sizes import usual_block_bytes
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._dask.load import as_dask, reblock, view_of
from dask_h5dist._inputs.groups import open_group
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.arguments import PathArg, StorageOptions, Unwritten
from dask_h5dist._model.urls import with_options
from dask_h5dist._objects.attributes import decode_attrs
from dask_h5dist._read.view import View
from dask_h5dist.errors import ArgumentError
from dask_h5dist.structured._array import Structured
from dask_h5dist.structured._convert import NDIM_KEY
from dask_h5dist.structured._tree import shared_ndim

# Fields divide the block size among them, but by no more than this, so that tasks do not become tiny.
_MAX_DIVISOR = 8


def _choose_chunks(arrays: Sequence[Any], ndim: int, axes: tuple[int, ...], given: Any) -> Chunks:
    largest = max(arrays, key=lambda array: cell_bytes(array, ndim))
    if given is not None:
        trailing = (-1,) * (largest.ndim - ndim)
        if isinstance(given, int):
            given = tuple(given if axis in axes else -1 for axis in range(ndim))
        chunks: Chunks = reblock(
            largest, (*given, *trailing) if isinstance(given, tuple | list) else given
        ).chunks
        if any(len(sizes) > 1 for axis, sizes in enumerate(chunks) if axis not in axes):
            raise ArgumentError(f"chunks={given!r} splits an axis that is not among the distaxes, {axes}.")
        return chunks[:ndim]
    chunks = tuple((size,) for size in largest.shape[:ndim])
    view = view_of(largest)
    if view is not None and len(view.source.pieces) > 1:  # Blocks end where partitions and files do.
        cut = [axis for axis in axes if axis == 0 or view.source.bounds]
        chunks = tuple(largest.chunks[axis] if axis in cut else whole for axis, whole in enumerate(chunks))
    grain, cell = stored_grain(arrays, ndim), cell_bytes(largest, ndim)
    divisor = min(_MAX_DIVISOR, sum(cell_bytes(array, ndim) for array in arrays) / max(1, cell))
    limit = max(int(usual_block_bytes() / max(1, divisor)), cell * math.prod(grain))
    return fit(chunks, grain, axes, cell, limit)


@remembering()
def open(
    path: PathArg | Sequence[PathArg],
    group: str = "/",
    distaxes: int | Sequence[int] | str = "all",
    *,
    names: str | Sequence[str] | None = None,
    ndim: int | None = None,
    chunks: Any = None,
    unwritten: Unwritten = "raise",
    fillvalue: Any = None,
    version: str | None = None,
    storage_options: StorageOptions = None,
) -> Structured:
    """Open the datasets below a group, or the variables of a store, as one lazy array of structures.

    Only the fields that are used get read, and only the part of them that is indexed.

    Parameters
    ----------
    path : path or list of paths
        A store or any HDF5 file. Several are joined on axis 0, as in `load`. The variables of a store
        have their rows first.
    group : str
        The group whose tree becomes the structure. Links are followed.
    distaxes : int, sequence of int, or "all"
        The axes that may be split into blocks; the others are whole in every block. The first are split
        first, into multiples of the stored chunks, until a block is near Dask's ``array.chunk-size``.
    names : list of str, optional
        The fields and groups to take, if not all. A store's IDs, and dimension scales that are not shaped
        like the data, become fields only when they are named here.
    ndim : int, optional
        The number of leading axes that the fields share, as for `Structured`.
    chunks : optional
        Dask blocks for the shared axes. An integer applies to each of the `distaxes`.
    unwritten, fillvalue, version
        As for `load`.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Returns
    -------
    Structured

    Examples
    --------
    >>> import h5py
    >>> with h5py.File("step.h5", "w") as file:
    ...     file["fields/E/x"], file["fields/E/y"] = np.ones((4, 6)), np.zeros((4, 6))
    >>> fields = h5d.structured.open("step.h5", "fields", distaxes=1, chunks=3)
    >>> fields.E.x.chunks
    ((4,), (3, 3))
    >>> fields[0, :2].compute().to_dict()
    {'E': {'x': array([1., 1.]), 'y': array([0., 0.])}}
    """
    path = with_options(path, storage_options)
    wanted = [names] if isinstance(names, str) else names
    if not isinstance(group, str):
        raise ArgumentError(f"group={group!r}; expected the path of a group, such as '/fields'.")
    if wanted is not None and not (
        isinstance(wanted, Sequence) and wanted and all(isinstance(name, str) for name in wanted)
    ):
        raise ArgumentError(f"names={names!r}; expected a list of fields or groups.")
    found = open_group(path, group, wanted, version)
    leaves = {
        name: as_dask(View.of(source, unwritten=unwritten, fillvalue=fillvalue))
        for name, source in found.sources.items()
    }
    if ndim is None and wanted is None:
        ndim = found.extra.get(NDIM_KEY)
    ndim = shared_ndim(leaves, ndim, f" of {group!r} in {path!s:.200}")
    blocks = _choose_chunks(list(leaves.values()), ndim, parse_distaxes(distaxes, ndim), chunks)
    attrs = {owner: decode_attrs(own) for owner, own in found.attrs.items()}
    return Structured._of({name: in_blocks(leaf, blocks) for name, leaf in leaves.items()}, ndim, attrs)
