"""`copy`: a whole hierarchy from one file, store or Zarr folder to another.

Between HDF5 files, `skeleton` rebuilds all but the large values, and tasks move or code those (`routes`).
Stores go through `merge` and `convert`, and every other pair of formats through xarray (`trees`).
"""
