"""How xarray's options for decoding apply to a store.

By default an entry decodes its values itself, to the very type that was stored. With other options it shows
the numbers and attributes that a netCDF file would have, and xarray decodes those.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.times import CALENDAR_UNITS, CF_UNITS, EPOCH, NOT_A_TIME, own_unit
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.cf import REFERENCES
from dask_h5dist._xarray.coder import Coder
from dask_h5dist._xarray.extension_types import as_pandas


def _option(decoders: Mapping[str, Any], key: str, name: str, default: Any) -> Any:
    """xarray takes most of them by variable, too."""
    value = decoders.get(key, default)
    return value.get(name, default) if isinstance(value, Mapping) else value


def _has_default_times(decoders: Mapping[str, Any], name: str, kind: str) -> bool:
    times = _option(decoders, "decode_times", name, True)
    if kind == "m":
        spans = _option(decoders, "decode_timedelta", name, None)
        return spans is True or (spans is None and times is True)
    return times is True and _option(decoders, "use_cftime", name, None) is None


def _as_counts(times: Array, divisor: int) -> Array:
    counts = times.astype(np.int64)
    return np.where(counts == NOT_A_TIME, counts, (counts + divisor // 2) // divisor)


def _with_counts(entry: Entry, name: str, decoders: Mapping[str, Any]) -> Entry:
    """Times that the store holds in a type of their own, as numbers with units."""
    if entry.convert is not None:
        encoding = {key: value for key, value in entry.encoding.items() if key != "calendar"}
        attrs = {**entry.attrs, "units": CALENDAR_UNITS, "calendar": entry.encoding["calendar"]}
        return replace(entry, convert=None, attrs=attrs, encoding=encoding)
    unit, coder = own_unit(entry.dtype), _option(decoders, "decode_times", name, True)
    if unit is None or entry.attrs.keys() & {"units", "calendar", "dtype"}:
        return entry
    if entry.dtype.kind == "m":
        attrs = {"units": CF_UNITS[unit], "dtype": f"timedelta64[{unit}]"}
        return replace(entry, convert=partial(_as_counts, divisor=1), attrs={**entry.attrs, **attrs})
    rounds = unit == "ns" and (
        getattr(coder, "use_cftime", None) or _option(decoders, "use_cftime", name, None)
    )
    attrs = {
        "units": f"{CF_UNITS['us' if rounds else unit]} since {EPOCH}",
        "calendar": "proleptic_gregorian",
    }
    return replace(
        entry, convert=partial(_as_counts, divisor=1000 if rounds else 1), attrs={**entry.attrs, **attrs}
    )


def _decoded(entry: Entry, name: str, decoders: Mapping[str, Any]) -> Entry:
    if "encoded" not in entry.note:
        kind = "M" if entry.convert else entry.view.dtype.kind
        is_as_asked = kind not in "mM" or entry.zone or _has_default_times(decoders, name, kind)
        return entry if is_as_asked else _with_counts(entry, name, decoders)
    coder = Coder.of(repr(name), entry.note["encoded"], entry.view.dtype, entry.attrs)
    if not _option(decoders, "mask_and_scale", name, True):
        return entry
    if coder.kind in "mM" and not ("units" in coder.attrs and _has_default_times(decoders, name, coder.kind)):
        return entry
    used = {*coder.attrs, *(["dtype"] if coder.kind == "m" else [])}
    attrs = {key: value for key, value in entry.attrs.items() if key not in used}
    entry = replace(entry, attrs=attrs, encoding={**entry.encoding, **coder.attrs})
    if "pandas" in entry.note:
        return replace(entry, to_pandas=partial(as_pandas, coder=coder, note=entry.note["pandas"]))
    return entry if coder.is_identity else replace(entry, coder=coder)


def _with_coordinates(catalogue: Catalogue, decode_coords: Any) -> Catalogue:
    """By default the coordinates are those that were stored.

    Otherwise CF's attributes decide, as in a file.
    """
    if decode_coords is True and not catalogue.note.get("applied"):
        return catalogue
    texts = [
        text for entry in catalogue.entries.values() for key, text in entry.added.items() if key in REFERENCES
    ]
    lists = [
        own.get("coordinates", "")
        for own in (catalogue.added, *(e.added for e in catalogue.entries.values()))
    ]
    referred = {word.rstrip(":") for text in texts for word in text.split()} - set(" ".join(lists).split())
    indexed, entries = catalogue.indexed.union(*catalogue.levels.values()), {}
    for name, entry in catalogue.entries.items():
        is_hidden = not decode_coords or " " in name or (name in referred and decode_coords != "all")
        is_coord = entry.coord and (not is_hidden or name in indexed or entry.dims == (name,))
        keys = {*REFERENCES, *(() if decode_coords else ["coordinates"])}
        shown = {key: text for key, text in entry.added.items() if key in keys}
        encoding = {key: value for key, value in entry.encoding.items() if key not in shown}
        entries[name] = replace(entry, coord=is_coord, attrs={**entry.attrs, **shown}, encoding=encoding)
    return replace(
        catalogue, entries=entries, attrs={**catalogue.attrs, **({} if decode_coords else catalogue.added)}
    )


def with_decoding(catalogue: Catalogue, decoders: Mapping[str, Any]) -> Catalogue:
    """`decoders` has options of `xarray.open_dataset`."""
    if not catalogue.is_store:
        return catalogue
    if "decode_coords" in decoders:
        catalogue = _with_coordinates(catalogue, decoders["decode_coords"])
    return replace(
        catalogue,
        entries={name: _decoded(entry, name, decoders) for name, entry in catalogue.entries.items()},
    )


def decoders_for(decode_cf: bool | None) -> dict[str, Any]:
    """For `open_dataset`. Times that a store holds in a type of their own stay times."""
    return {"mask_and_scale": decode_cf is not False}
