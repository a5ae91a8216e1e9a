"""`to_netcdf`: xarray writes a `skeleton`, tasks code the `blocks`, and the `draft` takes them."""
