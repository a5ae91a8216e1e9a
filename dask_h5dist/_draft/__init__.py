"""Filling a hidden HDF5 `file` from many tasks, each by one of the `routes`, and giving it its name."""
