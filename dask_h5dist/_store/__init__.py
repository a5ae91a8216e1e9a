"""A store on disk: its master and partitions, and the protocols that change them. It knows no Dask."""
