"""`h5dist copy`."""

from pathlib import Path
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import CODECS, ShapeType, codec_of, scheduler_options
from dask_h5dist._cli.output import say, size_text


def _chunks(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    rules: dict[str, Any] = {}
    for name, _, text in (each.rpartition("=") for each in given):
        sizes = (text,) if text == "auto" else ShapeType().convert(text, option, context)
        rules[name] = sizes[0] if len(sizes) == 1 else sizes
    if "" in rules and len(given) > 1:
        raise click.BadParameter("give it once for all arrays, or as NAME=SHAPE for each.")
    return rules.get("", rules or None)


@click.command("copy")
@click.argument("source")
@click.argument("target")
@click.option(
    "--compression",
    type=click.Choice(("keep", *CODECS)),
    default="keep",
    show_default=True,
    help="The codec of every array. Every HDF5 reader has gzip.",
)
@click.option("--level", type=int, metavar="N", help="For gzip 1 to 9, for zstd 1 to 22.  [default: 1]")
@click.option(
    "--chunks",
    metavar="[NAME=]SHAPE",
    multiple=True,
    callback=_chunks,
    help="New chunks: a number of whole rows, a shape such as 1,512,512, or 'auto' for about 1 MiB. With "
    "NAME they are for that array, and the option may be repeated.",
)
@click.option("--overwrite", is_flag=True, help="Replace what is at TARGET.")
@click.option(
    "--format",
    type=click.Choice(("hdf5", "store", "zarr")),
    help="That of TARGET, if its name does not tell.",
)
@click.option("--inline", is_flag=True, help="Take the values of virtual datasets and external storage in.")
@click.option("--plain", is_flag=True, help="From a store, write the netCDF file that xarray would.")
@scheduler_options
def copy_command(source: str, target: str, compression: str, **options: Any) -> None:
    """Copy or repack a whole file, store or Zarr.

    TARGET is Zarr if it ends in .zarr, a store if it has no suffix, and else an HDF5 file. From file to file
    all objects, attributes, links and references are kept. A file or Zarr appears whole or not at all.
    """
    path = h5d.copy(source, target, compression=codec_of(compression), **options)
    size = f" ({size_text(path.stat().st_size)})" if isinstance(path, Path) and path.is_file() else ""
    say(f"Copied to {path}{size}.")
