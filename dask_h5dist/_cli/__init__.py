"""The `h5dist` command. Its subcommands use the public API alone.

They import nothing heavy until they run, so that `h5dist --help` is quick.
"""

import click

from dask_h5dist import __version__
from dask_h5dist._cli.copy import copy_command
from dask_h5dist._cli.demo import demo_command
from dask_h5dist._cli.health import repair_command, status_command, verify_command
from dask_h5dist._cli.info import info_command
from dask_h5dist._cli.output import Commands
from dask_h5dist._cli.skerch import create_hdf5_layout_lop_command, merge_hdf5_command
from dask_h5dist._cli.versions import log_command, restore_command, tag_command, vacuum_command
from dask_h5dist._cli.write import convert_command, create_command, merge_command, shuffle_command


@click.group("h5dist", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="h5dist")
def main() -> None:
    """Inspect, check, convert and merge partitioned HDF5. Start with `h5dist demo`.

    The exit code is 0 on success, 1 on an error or if problems are found, and 2 on wrong usage.
    """


# In the order in which `--help` lists them.
main.add_command(demo_command)
main.add_command(info_command)
main.add_command(status_command)
main.add_command(verify_command)
main.add_command(create_command)
main.add_command(convert_command)
main.add_command(copy_command)
main.add_command(merge_command)
main.add_command(shuffle_command)
main.add_command(log_command)
main.add_command(tag_command)
main.add_command(restore_command)
main.add_command(vacuum_command)
main.add_command(repair_command)
main.add_command(create_hdf5_layout_lop_command)
main.add_command(merge_hdf5_command)
