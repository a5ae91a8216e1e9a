"""Find out that the disk is full before HDF5 does: a write that fails can leave the whole file unreadable."""

import errno
import os

import h5py

from dask_h5dist._hdf5.open import h5py_lock


def require_disk_space(file: h5py.File, size: int) -> None:
    """Raise `OSError` unless the file can grow by `size` bytes now."""
    if file.driver != "sec2":
        return
    # The lock keeps other threads from writing where the trial space is about to be cut off again.
    with h5py_lock:
        descriptor = file.id.get_vfd_handle()
        status = os.fstatvfs(descriptor)
        if status.f_blocks and size > status.f_bfree * status.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Only an actual allocation meets quotas and limits on the size of a file.
        if hasattr(os, "posix_fallocate"):
            end = os.fstat(descriptor).st_size
            try:
                os.posix_fallocate(descriptor, end, size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
            finally:
                os.ftruncate(descriptor, end)
