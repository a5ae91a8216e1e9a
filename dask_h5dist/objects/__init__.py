"""Python objects as readable HDF5 trees: with exact types, with versions, and without pickle.

Examples
--------
>>> from dask_h5dist import objects
>>> objects.dump({"beta": 0.5, "lattice": (8, 8), "energy": np.zeros(2)}, "run.h5")
>>> objects.extend("run.h5", {"energy": np.array([1.0, 2.0])})
>>> objects.load("run.h5", rows=[-1])
{'beta': 0.5, 'lattice': (8, 8), 'energy': array([2.])}
"""

from dask_h5dist._objects.read import read_value
from dask_h5dist._objects.strategies import Strategy, add_builtin, register_strategy, unregister_strategy
from dask_h5dist._objects.versions import VersionWarning
from dask_h5dist._objects.write import write_value
from dask_h5dist.objects import _dask
from dask_h5dist.objects._classes import H5able, register
from dask_h5dist.objects._functions import describe, dump, extend, is_object, load

__all__ = [
    "H5able",
    "Strategy",
    "VersionWarning",
    "describe",
    "dump",
    "extend",
    "is_object",
    "load",
    "read_value",
    "register",
    "register_strategy",
    "unregister_strategy",
    "write_value",
]

add_builtin(_dask.DaskArray())
