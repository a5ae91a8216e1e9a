"""The distributed HDF5 interface of skerch, with its names and signatures, on top of stores.

Examples
--------
>>> from dask_h5dist.skerch import DistributedHDF5Tensor
>>> index, parts, rows = DistributedHDF5Tensor.create("sketch_{}.h5", (3, 2), 2, "float32")
>>> for part in parts:
...     data, flags, file = DistributedHDF5Tensor.load(part)
...     data[:], flags[:] = 1.5, "OK"
...     file.close()
>>> float(h5d.read(DistributedHDF5Tensor.merge(index, check_success_flag="OK")).sum())
9.0
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import h5py

from dask_h5dist._api import write
from dask_h5dist._api.shared import parse_shape
from dask_h5dist._hdf5.handles import any_inherited
from dask_h5dist._hdf5.netcdf import is_bare
from dask_h5dist._hdf5.open import open_ordinary, plain_file
from dask_h5dist._io import storage
from dask_h5dist._merge.api import merge
from dask_h5dist._model.arguments import PathArg, parse_count
from dask_h5dist._model.design import even_lengths
from dask_h5dist._model.names import PRIVATE, Template
from dask_h5dist._model.urls import require_local
from dask_h5dist._model.values import UNWRITTEN
from dask_h5dist._store.locate import absolute, destination, find_master
from dask_h5dist.errors import ArgumentError, DamagedError, ExistsError, FormatError, NotFoundError
from dask_h5dist.skerch._index import IndexData, IndexFile

__all__ = ["INNER_FMT", "LO_FMT", "RO_FMT", "DistributedHDF5Tensor", "create_hdf5_layout_lop"]

LO_FMT = "leftouter_{}.h5"
RO_FMT = "rightouter_{}.h5"
INNER_FMT = "inner_{}.h5"

_Created: TypeAlias = tuple[str, list[str], list[tuple[int, int]]]
_Dataset: TypeAlias = "h5py.Dataset | IndexData"
_MaybeCreated: TypeAlias = _Created | tuple[None, None, None]


class _PartFile(h5py.File):  # type: ignore[misc]
    """Its listings leave out our records and netCDF's bare dimensions, which skerch's files lack."""

    def _is_listed(self, name: str) -> bool:
        if name.partition("/")[0] == PRIVATE:
            return False
        node = self.get(name)
        return not (isinstance(node, h5py.Dataset) and is_bare(node))

    def __iter__(self) -> Iterator[str]:
        return filter(self._is_listed, super().__iter__())

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def visit(self, func: Callable[[str], Any]) -> Any:
        return super().visit(lambda name: func(name) if self._is_listed(name) else None)

    def visititems(self, func: Callable[[str, Any], Any]) -> Any:
        return self.visit(lambda name: func(name, self[name]))


def _open_part(path: Path, *, writable: bool) -> h5py.File:
    """Open with HDF5's default locking, as skerch does, so that the caller can open the file too."""
    file = plain_file(path, writable=writable) if writable or any_inherited() else h5py.File(path, "r")
    if type(file) is h5py.File:  # Else it is a parent process's, and must keep its way of closing.
        file.__class__ = _PartFile
    return file


class _DamagedPartError(DamagedError, ValueError):
    """Callers of skerch's `merge` catch `ValueError` for an absent part."""


def _codec(compression: Any) -> Any:
    """h5py, and so skerch, takes a number as a level of gzip."""
    return "gzip" if type(compression) is int and 0 <= compression <= 9 else compression


def _new_location(basepath_fmt: PathArg) -> tuple[str, Template]:
    """The folder and template of a new dataset. Only one whose layout is unfinished may exist."""
    require_local(basepath_fmt, "skerch's interface")
    absolute(basepath_fmt)  # Refuses what is not a path.
    folder, name = os.path.split(os.fsdecode(basepath_fmt))
    template = Template(name)
    path, _, existing = destination(basepath_fmt)
    if existing and (existing.manifest.sealed or existing.group.token):
        raise ExistsError(
            f"A dataset is already at {path}, and is never wiped; remove it, or choose another path."
        )
    return folder, template


class DistributedHDF5Tensor:
    """An array cut along axis 0 into parts that unrelated jobs fill, with an index file over them.

    Examples
    --------
    >>> from dask_h5dist.skerch import DistributedHDF5Tensor
    >>> DistributedHDF5Tensor.create("sketch_{}.h5", (10, 2), 4, "float32")[1]
    ['sketch_000-004.h5', 'sketch_004-008.h5', 'sketch_008-010.h5']
    """

    MAIN_PATH = "ALL"
    DATA_NAME = "data"
    FLAG_NAME = "flags"
    FLAG_DTYPE = h5py.string_dtype()
    INITIAL_FLAG = UNWRITTEN

    @staticmethod
    def iter_partition_idxs(max_idx: int, partition_size: int) -> Iterator[tuple[int, int]]:
        """Yield the first row and the end of each part.

        Examples
        --------
        >>> list(h5d.skerch.DistributedHDF5Tensor.iter_partition_idxs(5, 2))
        [(0, 2), (2, 4), (4, 5)]
        """
        start = 0
        for length in even_lengths(max_idx, partition_size):
            yield start, start + length
            start += length

    @staticmethod
    def get_idxs_format(max_idx: int) -> str:
        """Give the format string for a part's rows in its file name.

        Examples
        --------
        >>> h5d.skerch.DistributedHDF5Tensor.get_idxs_format(10).format(4, 8)
        '004-008'
        """
        width = len(str(max_idx)) + 1
        return f"{{0:0{width}d}}-{{1:0{width}d}}"

    @classmethod
    def create(
        cls,
        basepath_fmt: PathArg,
        shape: Sequence[int],
        partition_size: int,
        dtype: Any,
        compression: Any = "lzf",
    ) -> _Created:
        """Lay out an empty dataset. An existing one is refused, unless a kill left it half laid out.

        Parameters
        ----------
        basepath_fmt : path
            A path with one ``{}`` in its file name.
        shape : tuple of int
        partition_size : int
            Rows per part.
        dtype : dtype
        compression : {"lzf", "gzip", "zstd", None}

        Returns
        -------
        all_path : str
            The index, which is a store's master.
        subpaths : list of str
        begs_ends : list of (int, int)

        Examples
        --------
        >>> h5d.skerch.DistributedHDF5Tensor.create("a_{}.h5", (3, 2), 2, "f4")
        ('a_ALL.h5', ['a_00-02.h5', 'a_02-03.h5'], [(0, 2), (2, 3)])
        """
        folder, template = _new_location(basepath_fmt)
        rows = parse_count(partition_size, "partition_size", 1)  # skerch knows no grids.
        parts = write.create(
            basepath_fmt, shape, dtype, partition_size=rows, compression=_codec(compression)
        ).partitions
        return (
            os.path.join(folder, template.master),
            [os.path.join(folder, part.path.name) for part in parts],
            [(part.start, part.stop) for part in parts],
        )

    @classmethod
    def load(cls, path: PathArg, filemode: str = "r+") -> tuple[_Dataset, _Dataset, "h5py.File | IndexFile"]:
        """Open a part, an index or a merged file.

        Parameters
        ----------
        path : path
        filemode : {"r+", "r"}

        Returns
        -------
        data, flags, file
            For a part or a merged file, h5py's objects; close the file when done. For an index, objects
            that are indexed in the same way, lock nothing, and raise on lost or unwritten rows.

        Examples
        --------
        >>> index, _, _ = h5d.skerch.DistributedHDF5Tensor.create("a_{}.h5", (3, 2), 2, "f4")
        >>> data, flags, file = h5d.skerch.DistributedHDF5Tensor.load(index)
        >>> data[1] = [1, 2]
        >>> data[1], flags[:].tolist()
        (array([1., 2.], dtype=float32), [b'initialized', b'OK', b'initialized'])
        >>> file.close()
        """
        if filemode not in ("r", "r+", "a"):
            raise ArgumentError(f"filemode={filemode!r} would not keep the data; expected 'r' or 'r+'.")
        place = absolute(path)
        if not storage.is_file(place):
            raise NotFoundError(f"No file is at {place}; expected a part, an index or a merged file.")
        master = find_master(place)
        with open_ordinary(place) as file:
            data, flags = file.get(cls.DATA_NAME), file.get(cls.FLAG_NAME)
            fits = isinstance(data, h5py.Dataset) and isinstance(flags, h5py.Dataset)
            is_index = not master.manifest.merged if master else fits and data.is_virtual
        if is_index:
            file = IndexFile(place, filemode)
        elif fits:
            file = _open_part(place, writable=filemode != "r")
        else:
            raise FormatError(f"{place} lacks the datasets 'data' and 'flags'; dask_h5dist.load reads it.")
        return file[cls.DATA_NAME], file[cls.FLAG_NAME], file

    @classmethod
    def merge(
        cls,
        all_path: PathArg,
        out_path: PathArg | None = None,
        compression: Any = "lzf",
        check_success_flag: str | None = None,
        delete_subfiles_while_merging: bool = False,
    ) -> PathArg:
        """Merge the parts into one file. If it is interrupted, the same call finishes it.

        Parameters
        ----------
        all_path : path
            The index.
        out_path : path, optional
            A new file. By default the merged file takes the index's place.
        compression : {"lzf", "gzip", "zstd", None}
        check_success_flag : str, optional
            The flag that every row must have. Rows flagged "initialized" are refused, unless it is that.
        delete_subfiles_while_merging : bool
            Delete each part once its copy is durable and checked, and at last the index.

        Returns
        -------
        path
            `out_path`, or `all_path` without one.

        Raises
        ------
        ValueError
            If the input is no index, a part is absent or damaged, or a flag is wrong.

        Examples
        --------
        >>> _ = h5d.store(np.arange(4), "a_{}.h5", partition_size=2)
        >>> h5d.skerch.DistributedHDF5Tensor.merge("a_ALL.h5", "a.h5", check_success_flag="OK")
        'a.h5'
        """
        try:
            master = find_master(all_path)
            # Our own merge may have been killed after publishing, with parts still to delete.
            if master and master.manifest.merged:
                resumes = delete_subfiles_while_merging and not master.manifest.is_skerch
                if not resumes:
                    raise ArgumentError(
                        f"{master.path} is not virtual but a part or a merged file; expected an index."
                    )
            merge(
                all_path,
                out_path,
                require_flag=check_success_flag,
                delete_partitions=delete_subfiles_while_merging,
                compression=_codec(compression),
            )
        except DamagedError as error:
            raise _DamagedPartError(str(error)) from error
        except ExistsError as error:
            raise ExistsError(
                f"{out_path} exists, and is not replaced; remove it, or choose another name."
            ) from error
        return all_path if out_path is None else out_path


def create_hdf5_layout_lop(
    root: PathArg,
    lop_shape: Sequence[int],
    dtype: Any,
    partition_size: int,
    lo_meas: int | None = None,
    ro_meas: int | None = None,
    inner_meas: int | None = None,
    lo_fmt: str = LO_FMT,
    ro_fmt: str = RO_FMT,
    inner_fmt: str = INNER_FMT,
) -> tuple[_MaybeCreated, _MaybeCreated, _MaybeCreated]:
    """Lay out the datasets for sketches of a linear operator.

    Parameters
    ----------
    root : path
        Their folder.
    lop_shape : (int, int)
        The operator's height ``h`` and width ``w``.
    dtype, partition_size
        As for `DistributedHDF5Tensor.create`.
    lo_meas, ro_meas, inner_meas : int, optional
        The numbers of left outer, right outer and inner measurements. The shapes are ``(lo_meas, w)``,
        ``(ro_meas, h)`` and ``(inner_meas, inner_meas)``.
    lo_fmt, ro_fmt, inner_fmt : str
        Their templates.

    Returns
    -------
    tuple
        For each of the three what `DistributedHDF5Tensor.create` returns, or ``(None, None, None)``.

    Examples
    --------
    >>> left, right, inner = h5d.skerch.create_hdf5_layout_lop("op", (100, 200), "f4", 5, ro_meas=10)
    >>> left, h5d.Store(right[0]).shape
    ((None, None, None), (10, 100))
    """
    if len(sizes := parse_shape(lop_shape)) != 2:
        raise ArgumentError(f"lop_shape={lop_shape!r}; expected the operator's height and width.")
    shapes = [(lo_meas, sizes[1]), (ro_meas, sizes[0]), (inner_meas, inner_meas)]
    paths = [os.path.join(root, name) for name in (lo_fmt, ro_fmt, inner_fmt)]
    wanted = [(path, parse_shape(s)) for path, s in zip(paths, shapes, strict=True) if s[0] is not None]
    if len(dict(wanted)) < len(wanted):
        raise ArgumentError(f"The templates {lo_fmt!r}, {ro_fmt!r} and {inner_fmt!r} must differ.")
    for path, shape in wanted:  # A refusal must not leave some of the three behind.
        _new_location(path)
        even_lengths(shape[0], partition_size)
    left, right, inner = (
        (None, None, None)
        if shape[0] is None
        else DistributedHDF5Tensor.create(path, parse_shape(shape), partition_size, dtype)
        for path, shape in zip(paths, shapes, strict=True)
    )
    return left, right, inner
