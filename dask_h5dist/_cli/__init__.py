"""The `h5dist` command. Each module named below has a `command`, and uses the public API alone.

They import nothing heavy until they run, so that `h5dist --help` is quick.
"""

import importlib

import click

from dask_h5dist import __version__
from dask_h5dist._cli.output import Commands

_MODULES = (
    "demo",
    "info",
    "status",
    "verify",
    "create",
    "convert",
    "merge",
    "shuffle",
    "repair",
    "create_hdf5_layout_lop",
    "merge_hdf5",
)


@click.group("h5dist", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="h5dist")
def main() -> None:
    """Inspect, check, convert and merge partitioned HDF5. Start with `h5dist demo`.

    The exit code is 0 on success, 1 on an error or if problems are found, and 2 on wrong usage.
    """


for _name in _MODULES:
    main.add_command(importlib.import_module(f"{__name__}.{_name}").command, _name)
