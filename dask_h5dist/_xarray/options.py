"""What the caller asks of an opening."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dask_h5dist._xarray.conventions import PhonyNames
from dask_h5dist._xarray.from_store import DecodeAttrs


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Options:
    """The arguments of `open_dataset`."""

    decode_attrs: DecodeAttrs
    name: str | None = None
    dim: str | None = None
    ids: Any = None
    extra_dims: Any = None
    rows: Any = None
    roi: Any = ()
    flags: bool = False
    fields: bool | None = False
    drop_variables: str | Iterable[str] | None = None
    unwritten: str = "raise"
    fillvalue: Any = None
    phony: PhonyNames | None = None
    one_array: bool = False  # Whether to keep a single data variable.
