"""Where installations of version 0.1.0, and its pickles, look for the xarray engine."""

from dask_h5dist._xarray.backend import H5DistBackend

__all__ = ["H5DistBackend"]
