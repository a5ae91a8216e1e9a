"""Dask arrays and graphs for loading and storing, and running them. It knows no h5py."""
