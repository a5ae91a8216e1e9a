"""A tree of arrays of one shape, handled as one lazy array of structures.

Examples
--------
>>> from dask_h5dist import structured
>>> fields = structured.Structured({"E": {"x": da.arange(4.0, chunks=2), "y": da.ones(4, chunks=2)}})
>>> _ = h5d.store(fields, "step")
>>> (structured.open("step")[1:] ** 2).E.x.compute()
array([1., 4., 9.])
"""

from dask_h5dist.structured._array import Structured
from dask_h5dist.structured._open import open

__all__ = ["Structured", "open"]
