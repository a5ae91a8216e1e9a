"""`KeyData`: one key of one source, as an array over the files of a run."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, overload

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dask_h5dist._api.handle import Store
from dask_h5dist._api.write import store
from dask_h5dist._dask.load import as_dask
from dask_h5dist._dask.parallel import read_view
from dask_h5dist._dask.table import Table
from dask_h5dist._inputs.meaning import check_meanings
from dask_h5dist._model.attributes import ROOT
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._read.view import View
from dask_h5dist.xfel import _labels
from dask_h5dist.xfel._files import CONTROL, text
from dask_h5dist.xfel._placing import find_rows
from dask_h5dist.xfel._rows import Rows, Share, read_attributes
from dask_h5dist.xfel._stamps import StampedView
from dask_h5dist.xfel._trains import Trains

if TYPE_CHECKING:
    import pandas
    import xarray as xr


class _Storable(NamedTuple):
    """A table in the form that `store` takes from adaptors."""

    table: Table

    def _h5dist_table(self) -> Table:
        return self.table


class KeyData(Trains):
    """The data of one key, from ``run[source, key]``. Indexing it chooses trains, not rows.

    A train has any number of rows, and a row has the shape `entry_shape`.

    Attributes
    ----------
    source, key : str
    section : str
        "CONTROL", "INSTRUMENT", "REDUCTION" or "ERRATA".

    Examples
    --------
    >>> from extra_data.tests.make_examples import make_fxe_da_file
    >>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
    >>> energy = h5d.xfel.open_run(".")["SA1_XTD2_XGM/DOOCS/MAIN:output", "data.intensityTD"]
    >>> energy.shape, energy.units
    ((400, 1000), 'μJ')
    >>> energy[:3].ndarray(roi=np.s_[:2]).shape
    (3, 2)
    >>> energy[:3].xarray(extra_dims=["pulse"]).dims
    ('trainId', 'pulse')
    >>> energy.dask_array(chunks=(100, -1)).numblocks
    (4, 1)
    """

    def __init__(
        self, source: str, key: str, section: str, shares: Sequence[Share], trains: Array, with_suspects: bool
    ) -> None:
        self.source, self.key, self.section = source, key, section
        self._shares, self._trains, self._with_suspects = shares, trains, with_suspects

    def __repr__(self) -> str:
        return f"<KeyData {self.source!r}, {self.key!r} for {len(self._trains)} trains>"

    def __getitem__(self, trains: Any) -> Self:
        return self.select_trains(trains)

    @cached_property
    def _model(self) -> Share:
        """The file that gives the key its shape and type. One without rows may have a wrong shape."""
        present = [share for share in self._shares if share.data]
        return next((share for share in present if share.count.any()), present[0])

    @cached_property
    def _rows(self) -> Rows:
        assert self._model.data is not None
        return find_rows(self._shares, self._model.data, self._trains, self._with_suspects)

    @cached_property
    def _attrs_by_file(self) -> list[tuple[str, dict[str, Any]]]:
        """Of the files that hold the chosen trains, which need not be like the rest of the run."""
        return [
            (f"{share.name} in {share.file.path}", read_attributes(share, self._is_control_value))
            for share in self._rows.shares or [self._model]
        ]

    def _warn_of_mixed_meanings(self) -> None:
        if len(self._rows.shares) > 1:
            check_meanings(self._attrs_by_file, refuse=False)

    def _view(self, roi: Any) -> View:
        for share in self._rows.shares:
            share.stamp.check()
        self._warn_of_mixed_meanings()
        return View.of(self._rows.source, self._rows.positions, roi)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows in the chosen trains, then `entry_shape`."""
        return (int(self._rows.counts.sum()), *self.entry_shape)

    @property
    def entry_shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self._rows.source.shape[1:]

    @property
    def dtype(self) -> DType:
        """The type of the values."""
        return self._rows.source.dtype

    @property
    def ndim(self) -> int:
        """The number of axes, that of the rows included."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that `ndarray` needs."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def _is_control_value(self) -> bool:
        return self.section == CONTROL and self.key.endswith(".value")

    def attributes(self) -> dict[str, Any]:
        """The HDF5 attributes of the key; for a control value, also those of its group."""
        return read_attributes(self._model, self._is_control_value)

    def _unit(self, form: str) -> str | None:
        check_meanings(self._attrs_by_file, refuse=True)
        attrs = next((attrs for _, attrs in self._attrs_by_file if f"unit{form}" in attrs), None)
        if attrs is None:
            return None
        prefix = text(attrs.get(f"metricPrefix{form}", ""))
        return ("μ" if prefix == "u" else prefix) + text(attrs[f"unit{form}"])

    @property
    def units(self) -> str | None:
        """The symbol of the unit, such as "μJ", if the files have one. It raises if they disagree."""
        return self._unit("Symbol")

    @property
    def units_name(self) -> str | None:
        """The name of the unit, such as "microjoule", if the file has one."""
        return self._unit("Name")

    def data_counts(self, labelled: bool = True) -> "pandas.Series | Array":
        """The number of rows of each of `train_ids`: a pandas Series by ID, or else a NumPy array."""
        counts = np.zeros(len(self._trains), np.int64)
        np.add.at(counts, self._trains.searchsorted(self._rows.train_ids), self._rows.counts)
        if not labelled:
            return counts.astype(np.uint64)
        import pandas  # Slow to import, and plain arrays do not need it.

        return pandas.Series(counts, index=self._trains.copy())

    def train_id_coordinates(self) -> Array:
        """The train ID of each row, as uint64."""
        return np.repeat(self._rows.train_ids, self._rows.counts)

    def drop_empty_trains(self) -> Self:
        """The same data, with only the trains that have rows among `train_ids`."""
        return self._only(np.unique(self._rows.train_ids))

    def ndarray(
        self, roi: Any = (), out: Array | None = None, read_procs: int = 1, decomp_threads: int = -1
    ) -> Array:
        """Read the rows into memory, on all cores. Strings of variable length are decoded.

        Parameters
        ----------
        roi : tuple, optional
            Indices for the axes of a row. Each applies to its own axis, as in h5py.
        out, read_procs, decomp_threads
            As for `dask_h5dist.read`.

        Returns
        -------
        numpy.ndarray
            `out`, if it was given.
        """
        is_plain = (
            out is None and isinstance(roi, tuple) and not roi and (read_procs, decomp_threads) == (1, -1)
        )
        if is_plain and (values := self._rows.from_memory()) is not None:
            self._warn_of_mixed_meanings()
            return values
        values = read_view(self._view(roi), out, read_procs, decomp_threads)
        if not _labels.holds_strings(self.dtype):
            return values
        if out is None:
            return _labels.decoded(values)
        out[...] = _labels.decoded(values)
        return out

    def _labelled(
        self, values: Any, dims: list[str], coords: dict[str, Any], name: str | None
    ) -> "xr.DataArray | xr.Dataset":
        if name is None:
            name = f"{self.source}.{self.key.removesuffix('.value') if self._is_control_value else self.key}"
        coords = {_labels.TRAIN_DIM: self.train_id_coordinates(), **coords}
        return _labels.labelled(values, dims, coords, name, self.units)

    def xarray(
        self,
        extra_dims: Sequence[str] | None = None,
        roi: Any = (),
        name: str | None = None,
        read_procs: int = 1,
        decomp_threads: int = -1,
        *,
        extra_coords: Mapping[str, Any] | bool | None = None,
    ) -> "xr.DataArray | xr.Dataset":
        """Read the rows into memory, labelled with ``trainId``.

        Parameters
        ----------
        extra_dims : list of str, optional
            Names for the axes of a row, which then have their positions as coordinates. By default
            "dim_0", "dim_1" and so on, without coordinates.
        name : str, optional
            By default the source and the key, joined by a dot.
        roi, read_procs, decomp_threads
            As for `ndarray`.
        extra_coords : mapping or True, optional
            Coordinates for the axes of a row. True gives positions also to axes with default names.

        Returns
        -------
        xarray.DataArray
            For records, an ``xarray.Dataset`` of their fields.
        """
        dims, coords = _labels.name_axes(self._view(roi).selection, extra_dims, extra_coords)
        return self._labelled(self.ndarray(roi, None, read_procs, decomp_threads), dims, coords, name)

    @overload
    def dask_array(
        self, labelled: Literal[False] = False, *, roi: Any = (), chunks: Any = None
    ) -> da.Array: ...
    @overload
    def dask_array(
        self, labelled: bool, *, roi: Any = (), chunks: Any = None
    ) -> "da.Array | xr.DataArray | xr.Dataset": ...
    def dask_array(
        self, labelled: bool = False, *, roi: Any = (), chunks: Any = None
    ) -> "da.Array | xr.DataArray | xr.Dataset":
        """The rows as a lazy array, which holds paths and so works on every scheduler.

        Parameters
        ----------
        labelled : bool
            Whether to wrap it as `xarray` does.
        roi : tuple, optional
            As for `ndarray`.
        chunks : optional
            Dask blocks. By default they are near Dask's ``array.chunk-size`` and end with each file.

        Returns
        -------
        dask.array.Array
            Or an xarray object that holds it.
        """
        view = self._view(roi)
        stamps = {
            piece.path: share.stamp
            for share in self._rows.shares
            if share.data
            for piece in share.data.pieces
        }
        array = as_dask(StampedView(view.source, view.selection, stamps=stamps), chunks)
        if _labels.holds_strings(self.dtype):
            array = array.map_blocks(_labels.decoded, meta=np.empty((0,) * array.ndim, object))
        if not labelled:
            return array
        return self._labelled(array, *_labels.name_axes(view.selection, None, None), None)

    def _h5dist_table(self, roi: Any = ()) -> Table:
        attrs = {"source": self.source, "key": self.key}
        if units := self.units:
            attrs["units"] = units
        return Table(
            {"data": self.dask_array(roi=roi)},
            ids=self.train_id_coordinates(),
            dim=_labels.TRAIN_DIM,
            attrs={ROOT: attrs, "data": attrs},
        )

    @overload
    def store(self, path: str | PathLike[str], *, compute: Literal[True] = True, **options: Any) -> Store: ...
    @overload
    def store(self, path: str | PathLike[str], *, compute: bool, **options: Any) -> Store | Delayed: ...
    def store(self, path: str | PathLike[str], *, roi: Any = (), **store_options: Any) -> Store | Delayed:
        """Copy the rows into a store labelled with ``trainId``.

        The store and its variable "data" get the attributes ``source``, ``key`` and, if known, ``units``.

        Parameters
        ----------
        path : path
            The store's folder or template.
        roi : tuple, optional
            As for `ndarray`.
        **store_options
            As for `dask_h5dist.store`.

        Returns
        -------
        Store
            Or with ``compute=False`` a ``dask.delayed`` value that gives it.

        Examples
        --------
        >>> from extra_data.tests.make_examples import make_fxe_da_file
        >>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
        >>> energy = h5d.xfel.open_run(".")["SA1_XTD2_XGM/DOOCS/MAIN:output", "data.intensityTD"]
        >>> s = energy[:2].store("energy")
        >>> s.ids.tolist(), s.attrs["units"]
        ([10000, 10001], 'μJ')
        """
        result: Store | Delayed = store(_Storable(self._h5dist_table(roi)), path, **store_options)
        return result
