"""`h5dist shuffle`."""

from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import scheduler_options
from dask_h5dist._cli.output import counted, say


@click.command("shuffle")
@click.argument("inputdir")
@click.argument("outdir")
@click.argument("num_output_chunks", type=click.IntRange(min=1))
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Chooses the order.")
@click.option(
    "--layout",
    type=click.Choice(("shards", "store")),
    default="shards",
    show_default=True,
    help="Shards as Cerebras Model Zoo reads them, or a store.",
)
@click.option("--memory-limit", metavar="SIZE", help="Memory for the rows of one task.  [default: 512MiB]")
@click.option(
    "--variable",
    "variables",
    metavar="NAME",
    multiple=True,
    help="Shuffle only this dataset; may be repeated. By default all that are row-aligned.",
)
@click.option("--overwrite", is_flag=True, help="Replace a finished output of other inputs or options.")
@click.option(
    "--multi_modal",
    "--multi-modal",
    is_flag=True,
    expose_value=False,
    help="Accepted as in Model Zoo. img_path travels with its row with or without it.",
)
@click.option(
    "--num_parallel",
    "--num-parallel",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Share the work among N runs of this command, started side by side.",
)
@click.option(
    "--worker_id",
    "--worker-id",
    type=click.IntRange(min=0),
    default=0,
    metavar="I",
    help="Which of those runs this is, from 0.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="Give up when another of those runs shows no sign of life for this long.",
)
@scheduler_options
def shuffle_command(
    inputdir: str, outdir: str, num_output_chunks: int, variables: tuple[str, ...], **options: Any
) -> None:
    """Shuffle the rows of HDF5 files into one random order.

    INPUTDIR is a folder, which is searched recursively, a store or a quoted glob. OUTDIR gets
    NUM_OUTPUT_CHUNKS files of equal length. If the shuffle is interrupted, the same command finishes it.
    """
    out = h5d.shuffle(inputdir, outdir, partitions=num_output_chunks, variables=variables or None, **options)
    noun = "shard" if options["layout"] == "shards" else "partition"
    say(f"Shuffled into {out}, {counted(num_output_chunks, noun)}.")
