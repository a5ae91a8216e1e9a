"""Files: publishing, partitions, the master and the one reader. Knows h5py, not Dask."""
