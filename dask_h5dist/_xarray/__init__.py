"""Between xarray objects and stores or ordinary files."""
