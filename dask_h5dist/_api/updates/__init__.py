"""The keywords that `store` shares with `to_zarr`: `region`, `append_dim` and their modes.

xarray is imported only where the source is one of its objects.
"""
