"""The graph of `to_netcdf`: a task for each block of the variables that the skeleton lacks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from dask.delayed import Delayed

from dask_h5dist._dask.compat import BlockGrid
from dask_h5dist._dask.map_blocks import Blocks
from dask_h5dist._draft.file import Block, Draft
from dask_h5dist._draft.graph import write_and_publish
from dask_h5dist._draft.routes import Route
from dask_h5dist._netcdf.blocks import block_sizes
from dask_h5dist._netcdf.routes import prepare_routes
from dask_h5dist._netcdf.skeleton import Pending


def _blocks(route: Route, values: Any) -> Blocks:
    sizes = block_sizes(values, route.unit)
    grid = BlockGrid(sizes)
    destinations = {
        position: Block(route, tuple(range(key.start, key.stop) for key in grid.key(position)))
        for position in np.ndindex(*map(len, sizes))
    }
    return Blocks({route.target.name: values}, sizes, destinations)


def fill_and_publish(
    draft: Draft, variables: Sequence[Pending], *, compute: bool, **options: Any
) -> Path | Delayed:
    """The options are `progress` and `scheduler`."""
    if compute and not variables:
        return draft.publish(None)
    routes = prepare_routes(draft.file, draft.path, variables)
    grids = [_blocks(route, pending.values) for route, pending in zip(routes, variables, strict=True)]
    return write_and_publish(draft, grids, compute=compute, **options)
