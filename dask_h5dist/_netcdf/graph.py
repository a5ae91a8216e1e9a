"""The graph of `to_netcdf`: code each block, lay the file out, copy each block's chunks, and publish."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.task_spec import TaskRef

from dask_h5dist._dask.compat import BlockGrid
from dask_h5dist._dask.map_blocks import Blocks, map_blocks_then
from dask_h5dist._dask.run import run_then, task_per_item
from dask_h5dist._netcdf.blocks import Chunked, Route, block_sizes
from dask_h5dist._netcdf.draft import Block, Draft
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


def write_and_publish(
    draft: Draft, grids: Sequence[Blocks], *, compute: bool, **options: Any
) -> Path | Delayed:
    """The destinations of the grids are `Block`s."""
    layout = map_blocks_then(draft.caller, draft.write_block, draft.lay_out, grids, compute=False, **options)
    spills = sum(isinstance(block.route, Chunked) for grid in grids for block in grid.destinations.values())
    copies = task_per_item(f"{draft.caller}-copy", draft.copy, range(spills), TaskRef(layout.key))
    keys = [layout.key, *(task.key for task in copies)]
    return run_then(
        draft.caller, draft.publish, keys, tasks=copies, arrays=[layout], compute=compute, **options
    )
