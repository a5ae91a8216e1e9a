"""`python -m dask_h5dist` is the `h5dist` command."""

from dask_h5dist._cli import main

if __name__ == "__main__":
    main(prog_name="h5dist")
