"""`h5dist merge`."""

from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import CODECS, codec_of, scheduler_options
from dask_h5dist._cli.output import say, size_text


@click.command("merge")
@click.argument("path")
@click.argument("out", required=False)
@click.option("--require-flag", metavar="WORD", help="Refuse unless every row has this flag.")
@click.option("--delete-partitions", is_flag=True, help="Delete each partition once its copy is checked.")
@click.option(
    "--compression",
    type=click.Choice(("keep", *CODECS)),
    default="keep",
    show_default=True,
    help="Another codec than the store's has every chunk coded again.",
)
@click.option("--overwrite", is_flag=True, help="Let OUT replace an existing file.")
@scheduler_options
def merge_command(path: str, out: str | None, compression: str, **options: Any) -> None:
    """Merge a store into one plain HDF5 file.

    Without OUT, the store's master itself becomes the merged file. IDs, flags and attributes are kept, and
    unwritten rows are refused. If the merge is interrupted, the same command finishes it.
    """
    merged = h5d.merge(path, out, compression=codec_of(compression), **options)
    say(f"Merged into {merged} ({size_text(merged.stat().st_size)}).")
