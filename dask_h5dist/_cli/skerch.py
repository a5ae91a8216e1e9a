"""`h5dist create_hdf5_layout_lop` and `merge_hdf5`, with the flags of skerch's commands."""

import os
import tempfile
from typing import Any

import click

from dask_h5dist._cli.options import ShapeType, scheduler_options
from dask_h5dist._cli.output import counted, say
from dask_h5dist.errors import ExistsError

_COUNT = click.IntRange(min=1)


@click.command("create_hdf5_layout_lop")
@click.option(
    "--hdf5dir", metavar="DIR", help="A new or empty folder. Without it, a temporary one is offered."
)
@click.option("--lop_shape", type=ShapeType(), default="100,200", show_default=True, help="Height and width.")
@click.option("--dtype", default="float32", show_default=True, help="A NumPy type.")
@click.option("--partsize", type=_COUNT, default=1, show_default=True, metavar="ROWS", help="Rows per part.")
@click.option("--lo", type=_COUNT, metavar="N", help="The number of left outer measurements.")
@click.option("--ro", type=_COUNT, metavar="N", help="The number of right outer measurements.")
@click.option("--inner", type=_COUNT, metavar="N", help="The number of inner measurements.")
def create_hdf5_layout_lop_command(
    hdf5dir: str | None,
    lop_shape: tuple[int, ...],
    dtype: str,
    partsize: int,
    lo: int | None,
    ro: int | None,
    inner: int | None,
) -> None:
    """Lay out an operator's sketches, as skerch does.

    For an operator of shape (h, w) the datasets have the shapes (lo, w), (ro, h) and (inner, inner).
    """
    from dask_h5dist.skerch import create_hdf5_layout_lop

    if not (lo or ro or inner):
        raise click.UsageError("Give at least one of --lo, --ro and --inner.")
    if hdf5dir is None:
        click.confirm("No --hdf5dir was given. Use a new temporary folder?", abort=True)
        hdf5dir = tempfile.mkdtemp(prefix="h5dist-")
    if os.path.lexists(hdf5dir) and os.listdir(hdf5dir):
        raise ExistsError(f"{hdf5dir} is not empty; choose a new or empty folder.")
    for index, parts, _ in create_hdf5_layout_lop(hdf5dir, lop_shape, dtype, partsize, lo, ro, inner):
        if parts is not None:
            say(f"Created {index} with {counted(len(parts), 'part')}.")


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

    Rows flagged "initialized" are refused, unless --ok_flag asks for them. If the merge is interrupted, the
    same command finishes it.
    """
    from dask_h5dist.skerch import DistributedHDF5Tensor

    # With either option, the cluster is Dask's default scheduler by now.
    merged = DistributedHDF5Tensor.merge(in_path, out_path, "lzf", ok_flag, delete_subfiles)
    say(f"Merged into {merged}.")
