"""Python values as trees of HDF5 nodes.

This layer imports neither Dask, xarray nor torch. `dask_h5dist.objects` adds the strategy for Dask
arrays, and is the public face of it all.
"""

from dask_h5dist._objects import (
    arrays,
    containers,
    instances,
    labelled,
    legacy,
    pickled,
    scalars,
    tensors,
    toplevel,
)
from dask_h5dist._objects.strategies import add_builtin

add_builtin(
    *scalars.STRATEGIES,
    *containers.STRATEGIES,
    *arrays.STRATEGIES,
    *instances.STRATEGIES,
    *tensors.STRATEGIES,
    *labelled.STRATEGIES,
    pickled.Pickled(),
    legacy.Unmarked(),
    toplevel.Wrapper(),
)
