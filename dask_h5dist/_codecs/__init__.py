"""HDF5 filter pipelines, bytes to bytes, run outside h5py and its lock.

To add a codec, add an entry to `CODECS` in `pipeline.py`.
"""
