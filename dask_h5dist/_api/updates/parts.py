"""What one call writes to one group."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from dask_h5dist._api.options import StoreOptions
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.master import Master
from dask_h5dist._store.locate import Target, destination
from dask_h5dist.errors import NotFoundError


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """What a call writes to one group."""

    group: str
    source: Any
    options: StoreOptions
    labelled: Any  # The source, in a tree with the coordinates that it inherits.
    _: KW_ONLY
    is_static: bool = False  # Whether its tree is appended to along a dimension that it lacks.
    others: Any = None  # Once an append is split: the Dataset of what it writes without `append_dim`.

    @property
    def is_xarray(self) -> bool:
        return is_a(self.source, "xarray.Dataset", "xarray.DataArray")


def require_stored(target: Target) -> Master:
    if (master := target.stored()) is None:
        place = f"{destination(target.given)[0]}{f' in the group {target.group!r}' if target.group else ''}"
        raise NotFoundError(
            f"Nothing is stored at {place}, and a region or mode='r+' only changes values. Write a template "
            "first, with store(..., compute=False)."
        )
    return master
