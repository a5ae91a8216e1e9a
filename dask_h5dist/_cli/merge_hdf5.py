"""`h5dist merge_hdf5`, with the flags of skerch's command."""

from typing import Any

import click

from dask_h5dist._cli.options import scheduler_options
from dask_h5dist._cli.output import say


@click.command("merge_hdf5")
@click.option("--in_path", required=True, metavar="FILE", help="The index, such as leftouter_ALL.h5.")
@click.option("--out_path", metavar="FILE", help="A new file. Without it, the index becomes the merged file.")
@click.option("--ok_flag", metavar="WORD", help="Refuse unless every row has this flag.")
@click.option("--delete_subfiles", is_flag=True, help="Delete each part once its copy is checked.")
@scheduler_options
def merge_hdf5_command(
    in_path: str, out_path: str | None, ok_flag: str | None, delete_subfiles: bool, scheduler: Any
) -> None:
    """Merge into one LZF file, as skerch does.

    Rows flagged "initialized" are refused. If the merge is interrupted, the same command finishes it.
    """
    from dask_h5dist.skerch import DistributedHDF5Tensor

    # With either option, the cluster is Dask's default scheduler by now.
    merged = DistributedHDF5Tensor.merge(in_path, out_path, "lzf", ok_flag, delete_subfiles)
    say(f"Merged into {merged}.")
