"""The load, store and merge graphs, and running them. Knows Dask, not h5py."""
