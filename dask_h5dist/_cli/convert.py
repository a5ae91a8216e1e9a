"""`h5dist convert`."""

from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import chunks_option, codec_of, compression_option, scheduler_options
from dask_h5dist._cli.output import say, summary


@click.command("convert")
@click.argument("paths", metavar="INPUT... OUT", nargs=-1, required=True)
@click.option("--name", metavar="NAME", help="The dataset or variable to take, where there are several.")
@click.option("--source", metavar="NAME", help="The source to take from a European XFEL run.")
@click.option("--key", metavar="NAME", help="The key of that source, such as image.data.")
@click.option(
    "--partition-size",
    type=int,
    metavar="ROWS",
    help="Rows per partition.  [default: a store's own; for a file about 32 MiB]",
)
@chunks_option
@compression_option
@click.option(
    "--mode",
    type=click.Choice(("w-", "w", "resume", "append")),
    default="w-",
    show_default=True,
    help="Refuse, replace, finish or extend a store that is already at OUT.",
)
@scheduler_options
def convert_command(
    paths: tuple[str, ...],
    name: str | None,
    source: str | None,
    key: str | None,
    compression: str,
    **options: Any,
) -> None:
    """Make a store of HDF5 files or an XFEL run.

    Several INPUTs are joined on axis 0 in the order given; a folder or a quoted glob in natural order, with
    2 before 10. A store or merged file keeps its variables, IDs, flags and attributes. From a European XFEL
    run, --source and --key make a store labelled with train IDs.
    """
    from dask_h5dist import xfel

    *inputs, out = paths
    if not inputs:
        raise click.UsageError("Give the input, and then the path of the new store.")
    options["compression"] = codec_of(compression)
    if (source is None) != (key is None) or (source is not None and name is not None):
        raise click.UsageError("Give --source and --key together, and without --name.")
    if source is not None and key is not None:
        store = xfel.open_run(inputs)[source, key].store(out, **options)
    elif name is None and xfel.is_run(inputs[0]):
        raise click.UsageError(
            f"{inputs[0]} is a European XFEL run; choose --source and --key from `h5dist info --json`."
        )
    else:
        store = h5d.convert(inputs, out, name, **options)
    say(f"Stored {summary(store)}.")
