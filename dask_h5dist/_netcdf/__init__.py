"""`to_netcdf`: xarray writes a `skeleton`, and tasks write the `blocks` into that."""
