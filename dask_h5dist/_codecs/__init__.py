"""HDF5 filter pipelines, bytes to bytes, run outside h5py and its lock."""
