"""Find out that the disk is full before HDF5 does: a write that fails can leave the whole file unreadable."""

import h5py

from dask_h5dist._hdf5.handles import h5py_lock
from dask_h5dist._io import disk


def require_disk_space(file: h5py.File, size: int) -> None:
    """Raise `OSError` unless the file can grow by `size` bytes now."""
    if file.driver != "sec2":
        return
    # The lock keeps other threads from writing where the trial space is about to be cut off again.
    with h5py_lock:
        disk.require_space(file.id.get_vfd_handle(), file.filename, size)
