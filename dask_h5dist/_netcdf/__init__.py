"""`to_netcdf`: xarray writes a `skeleton` of the file, tasks code the `blocks`, and the `draft` takes them."""
