"""From a variable and `encoding=` to the values, attributes and note that are stored for it.

Its *note* has up to three things besides those of `cf`. `encoded` is the type of values that a `Coder` has
encoded. `pandas` describes a categorical or nullable type. `given` has the keys that only need to come back.
The group's own note says whether encodings were `applied`, and whether a variable is `unnamed`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.attributes import FILLS, agree_on, fill_values, is_packed
from dask_h5dist._model.chunking import choose_grid_chunks
from dask_h5dist._model.compatibility import DATES, TEXT, XARRAY_NOTES, Description
from dask_h5dist._model.dtypes import OBJECT_BYTES, DType, memory_itemsize, varies_in_length
from dask_h5dist._model.encoding import (
    CHUNK_KEYS,
    STORAGE_KEYS,
    Preferences,
    chunks_in,
    compressor_in,
    text_width_in,
)
from dask_h5dist._model.grid import bounds_of
from dask_h5dist._objects.attributes import decode_attrs
from dask_h5dist._xarray.cf import REFERENCES
from dask_h5dist._xarray.coder import NUMBER_KEYS, TIME_KEYS, Coder
from dask_h5dist._xarray.coder_choice import extension_coder, first_cell, new_coder, with_storable_type
from dask_h5dist._xarray.extension_types import (
    check_categories,
    describe_type,
    is_extension_type,
)
from dask_h5dist.errors import ArgumentError, UnknownNameError

NOTE_KEYS = ("encoded", "pandas", "given")
# netCDF's ways to store text and to round. A store needs neither, and hands them on to `to_netcdf`.
_HANDED_ON = ("char_dim_name", "_Encoding", "least_significant_digit", "significant_digits", "quantize_mode")
_DESCRIPTIVE = ("source", "original_shape", "preferred_chunks", "endian", "coordinates", *REFERENCES)
_KNOWN_KEYS = {"dtype", *NUMBER_KEYS, *TIME_KEYS, *STORAGE_KEYS, *_HANDED_ON, *_DESCRIPTIVE}


class Encoded(NamedTuple):
    variable: xr.Variable  # As it is to be stored, with the attributes that say how to decode it.
    note: Mapping[str, Any] = {}
    preferences: Preferences = Preferences()  # With chunks in the variable's own order of axes.
    varies_in_length: bool = False  # Whether its objects are known to be no dates.


def coder_of(stored: Description, name: str, what: str, *, any_packing: bool = False) -> Coder | None:
    """How a variable of a store is encoded; None if it holds its values as they were given.

    With `any_packing`, one that was stored as packed numbers counts as encoded too.
    """
    variable, attrs = stored.schema.arrays.get(name), stored.attrs.get(name, {})
    note = stored.extra.get(XARRAY_NOTES, {}).get(name, {})
    decoded = note.get("encoded")
    if variable is not None and decoded is None and any_packing and variable.dtype.kind in "iuf":
        if " since " in str(attrs.get("units")) and not stored.has_times(name):
            is_real = str(attrs.get("calendar", "standard")).lower().endswith(("standard", "gregorian"))
            decoded = "<M8[ns]" if is_real else DATES
        elif is_packed(attrs):
            decoded = "<f8"
    if variable is None or decoded is None:
        return None
    return replace(Coder.of(what, decoded, variable.dtype, decode_attrs(attrs)), is_nullable="pandas" in note)


def _with_nan(variable: xr.Variable, coder: Coder) -> xr.Variable:
    """With NaN where its own attributes mark gaps, if packing would otherwise make numbers of those."""
    if is_packed(coder.attrs) and variable.dtype.kind in "iuf":
        for fill in fill_values(variable.attrs):
            data: Any = variable.data
            masked = np.where(data == fill, np.nan, data)
            variable = xr.Variable(variable.dims, masked, variable.attrs, variable.encoding)
    return variable


def encoded_with(coder: Coder, variable: xr.Variable) -> xr.Variable:
    """A variable in the stored form, unless it is in that already. Its own attributes stay, to be checked."""
    if coder.is_encoded(variable.dtype, variable.attrs):
        return variable
    data = _with_nan(variable, coder).data
    values = coder.encode_array(data if isinstance(variable.dtype, np.dtype) else pd.array(data))
    own = (
        {"dtype": f"timedelta64[{np.datetime_data(np.dtype(coder.decoded))[0]}]"} if coder.kind == "m" else {}
    )
    return xr.Variable(
        variable.dims, values, {**variable.attrs, **coder.attrs, **own, **variable.attrs}, variable.encoding
    )


def without_text_gaps(variable: xr.Variable, what: str, dtype: DType) -> xr.Variable:
    """For text that is to have no fill value. Its gaps become empty, with a warning."""
    has_objects = variable.dtype == object or isinstance(variable.dtype, pd.StringDtype)
    if not has_objects or not (varies_in_length(dtype) or dtype.kind == "S"):
        return variable
    if (
        not is_lazy(variable.data)
        and not pd.isna(np.asarray(variable.data, object)).any()
        and dtype.kind != "S"
    ):
        return variable
    return encoded_with(Coder(what, TEXT, dtype if dtype.kind in "OS" else np.dtype(object), {}), variable)


def _split_blocks(variable: xr.Variable, dim: str) -> dict[str, int]:
    """The length of the blocks on each dimension that they cut evenly, besides that of the rows."""
    sizes = {str(name): own for name, own in variable.chunksizes.items() if name != dim and len(own) > 1}
    return {name: own[0] for name, own in sizes.items() if len(set(own[:-1])) == 1 and own[-1] <= own[0]}


def _given(
    encoding: Mapping[str, Any], chunks: tuple[int, ...] | None, variable: xr.Variable
) -> dict[str, Any]:
    given = {
        key: np.asarray(encoding[key]).item()
        for key in (*_HANDED_ON, "fletcher32")
        if encoding.get(key) is not None
    }
    if chunks:
        given |= {"chunks" if encoding.get("chunks") else "chunksizes": list(chunks)}
    if "_FillValue" in encoding and encoding["_FillValue"] is None:
        given["marks_nan"] = False
    elif variable.dtype.kind == "f" and not (
        variable.attrs.keys() & set(FILLS) or "missing_value" in encoding
    ):
        given["marks_nan"] = True
    if (dtype := encoding.get("dtype")) is not None and np.dtype(dtype).kind in "Sb":
        given["dtype"] = "bool" if np.dtype(dtype).kind == "b" else "S1"
        if given["dtype"] == "S1" and variable.dtype.kind in "UT":
            given.setdefault("_Encoding", "utf-8")
    elif dtype is not None:
        given["enum_name"] = (np.dtype(dtype).metadata or {}).get("enum_name")
    return given


@dataclass(frozen=True, slots=True, kw_only=True)
class Encodings:
    """What decides how the variables of an object are encoded."""

    applies: bool = False  # Whether the variables' own count.
    explicit: Mapping[Any, Mapping[str, Any]] = field(default_factory=dict)  # These take their place.
    compression: str | None = "gzip"  # For an encoding that has a level and no codec.
    unlimited: tuple[str, ...] | None = None
    stored: Description | None = None  # Its variables keep their encodings.
    any_packing: bool = False  # See `coder_of`.

    def check_names(self, names: Collection[Any]) -> None:
        if unknown := [name for name in self.explicit if name not in names]:
            raise UnknownNameError(f"encoding names {unknown}; expected some of {list(names)}.")
        for name, own in self.explicit.items():
            if unknown := sorted(own.keys() - _KNOWN_KEYS):
                raise ArgumentError(f"unexpected encoding parameters for {name!r}: {unknown}; see store().")

    def _own(self, name: Any, variable: xr.Variable) -> dict[str, Any]:
        return dict(self.explicit.get(name, variable.encoding if self.applies else {}))

    def _asked(self, name: str, dataset: xr.Dataset) -> dict[str, Any]:
        """As CF requires, bounds have the units and calendar of their times."""
        variable = dataset.variables[name]
        encoding = self._own(name, variable)
        if not self.applies or variable.dtype.kind not in "MO" or encoding.get("units"):
            return encoding
        for other, times in dataset.variables.items():
            if other != name and str(times.attrs.get("bounds", times.encoding.get("bounds"))) == name:
                coder = new_coder(
                    times, self._own(other, times), repr(other), first_cell(times), applies=True
                )
                if coder is not None and coder.kind == "M":
                    # Whether lazy bounds are whole in those units is not known yet.
                    fractions = {"dtype": float} if is_lazy(variable.data) else {}
                    return fractions | {key: coder.attrs[key] for key in TIME_KEYS} | encoding
        return encoding

    def encode(
        self, name: str, stored_name: str, variable: xr.Variable, dataset: xr.Dataset, dim: str
    ) -> Encoded:
        """`variable` is that of the dataset, perhaps in blocks. `dim` is the dimension of the rows."""
        what, encoding, is_explicit = repr(name), self._asked(name, dataset), name in self.explicit
        if self.stored and stored_name in self.stored.schema.arrays and not is_explicit:
            return self._as_stored(
                self.stored, stored_name, with_storable_type(variable, {}, what, applies=False), what
            )
        variable = with_storable_type(variable, encoding, what, applies=self.applies)
        note: dict[str, Any] = (
            {"pandas": describe_type(variable.dtype, what)} if is_extension_type(variable.dtype) else {}
        )
        chunks, first = (
            _fitting_chunks(encoding, variable, what, is_explicit=is_explicit),
            first_cell(variable),
        )
        coder = new_coder(variable, encoding, what, first, applies=self.applies)
        given = _given(encoding, chunks, variable) if self.applies else {}
        if self.applies and chunks is None and (blocks := _split_blocks(variable, dim)):
            # As in Zarr, the variable comes back in its blocks, and no chunk lies in two of them.
            given["preferred_chunks"] = blocks
            edges = [bounds_of(list(own)) for own in variable.chunks or ()]
            chunks = choose_grid_chunks(edges, memory_itemsize(coder.dtype if coder else variable.dtype))
        note |= {"given": given} if given else {}
        preferences = Preferences(
            chunks,
            compressor_in(encoding, self.compression, what, is_explicit=is_explicit),
            text_width=text_width_in(encoding, what),
        )
        has_text = isinstance(first, str | bytes)
        if coder is None:
            if is_lazy(variable.data) and (has_text or first is None):
                variable = without_text_gaps(
                    variable, what, OBJECT_BYTES if isinstance(first, bytes) else variable.dtype
                )
            return Encoded(variable, note, preferences, has_text)
        if coder.kind != "O" and coder.fill is not None:
            preferences = preferences._replace(fill=np.array(coder.fill, coder.dtype))
        bare = _with_nan(variable, coder).copy(deep=False)
        bare.attrs = {key: value for key, value in variable.attrs.items() if key not in coder.attrs}
        return Encoded(encoded_with(coder, bare), {**note, "encoded": coder.decoded}, preferences, has_text)

    def _as_stored(self, stored: Description, name: str, variable: xr.Variable, what: str) -> Encoded:
        old, note = stored.schema.arrays[name], stored.extra.get(XARRAY_NOTES, {}).get(name, {})
        note = {key: note[key] for key in NOTE_KEYS if key in note}
        coder = coder_of(stored, name, what)
        if coder and coder.kind in "mM" and coder.is_encoded(variable.dtype, variable.attrs):
            # Numbers that replace the times may count something else. An append of those is refused later.
            own = {key: variable.attrs[key] for key in TIME_KEYS if key in variable.attrs}
            if not all(agree_on(key, own, coder.attrs) for key in own):
                del note["encoded"]
        given = note.get("given", {})
        sizes = given.get("chunksizes") or given.get("chunks")
        chunks = tuple(sizes) if sizes and len(sizes) == variable.ndim else None
        return Encoded(
            as_stored(stored, name, variable, what, any_packing=self.any_packing),
            note,
            Preferences(chunks, old.compressor, old.fillvalue),
            varies_in_length(old.dtype),
        )

    def keeping(self, stored: Description | None) -> "Encodings":
        return replace(self, stored=stored)


def as_stored(
    stored: Description, name: str, variable: xr.Variable, what: str, *, any_packing: bool
) -> xr.Variable:
    """A variable in the encoding that the store has for it, whatever its own is."""
    coder = coder_of(stored, name, what, any_packing=any_packing)
    if coder is None:
        if is_extension_type(variable.dtype):
            coder = extension_coder(variable, {}, what)
            return encoded_with(replace(coder, attrs={}), variable) if coder else variable
        return without_text_gaps(variable, what, stored.schema.arrays[name].dtype)
    if not coder.is_encoded(variable.dtype, variable.attrs):
        check_categories(
            variable.data, stored.extra.get(XARRAY_NOTES, {}).get(name, {}).get("pandas", {}), what
        )
    return encoded_with(coder, variable)


def _fitting_chunks(
    encoding: Mapping[str, Any], variable: xr.Variable, what: str, *, is_explicit: bool
) -> tuple[int, ...] | None:
    """A variable's own no longer count once it has been cut on several axes, or transposed."""
    if not is_explicit:
        shape = encoding.get("original_shape", variable.shape)
        sizes = next((encoding[key] for key in CHUNK_KEYS if encoding.get(key) is not None), ())
        has_rank = isinstance(sizes, tuple | list) and len(sizes) == len(shape) == variable.ndim
        if not has_rank or np.count_nonzero(np.not_equal(shape, variable.shape)) > 1:
            return None
    return chunks_in(encoding, variable.shape, what)
