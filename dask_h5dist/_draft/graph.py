"""The graph of a draft: write each block, lay the file out, copy each block's chunks, and publish."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import TaskRef

from dask_h5dist._dask.map_blocks import Blocks, map_blocks_then
from dask_h5dist._dask.run import run_then, task_per_item
from dask_h5dist._draft.file import Draft
from dask_h5dist._draft.routes import Chunked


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
