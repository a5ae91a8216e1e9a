"""Lazy map and reduce over Dask, NumPy and structured arrays, within a memory limit.

Examples
--------
>>> from dask_h5dist import mapreduce
>>> _ = h5d.store({"x": np.arange(1000.0), "y": np.ones(1000)}, "run")
>>> s = h5d.structured.open("run")
>>> float(mapreduce.map_reduce(lambda b: b.x * b.y, np.add, s, memory_limit="4kB").compute())
499500.0
"""

from dask_h5dist.mapreduce._functions import accumulate, fragments, map, map_reduce, reduce

__all__ = ["accumulate", "fragments", "map", "map_reduce", "reduce"]
