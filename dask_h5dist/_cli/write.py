"""`h5dist create`, `convert`, `merge` and `shuffle`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import (
    CODECS,
    PartitionSizeType,
    ShapeType,
    chunks_option,
    codec_of,
    compression_option,
    scheduler_options,
    version_option,
)
from dask_h5dist._cli.output import counted, say, size_text, summary


def _fillvalue(text: str | None, dtype: str) -> Any:
    if text is None or dtype.lstrip("<>|=")[:1] in ("U", "T", "O"):
        return text
    if dtype.lstrip("<>|=")[:1] == "S":
        return text.encode()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float, complex):
        try:
            return number(text)
        except ValueError:
            continue
    raise click.BadParameter(f"{text!r}; expected a number, such as -1 or nan.", param_hint="'--fillvalue'")


def _attrs(pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair[1:]:
            raise click.BadParameter(f"{pair!r}; expected NAME=TEXT.", param_hint="'--attr'")
    return {name: text for name, _, text in (pair.partition("=") for pair in pairs)}


@click.command("create")
@click.argument("path")
@click.option("--shape", type=ShapeType(), required=True, help="The whole array's, such as 1000,512,512.")
@click.option("--dtype", required=True, help="A NumPy type, such as float32.")
@click.option(
    "--partition-size",
    type=PartitionSizeType(),
    required=True,
    help="Rows per partition, or a size for each axis such as 10,512,512, where -1 is all of it.",
)
@click.option("--dim", metavar="NAME", help="The name of axis 0.  [default: sample]")
@chunks_option
@click.option("--fillvalue", metavar="VALUE", help="What unwritten cells read as, where that is allowed.")
@click.option("--attr", "attrs", multiple=True, metavar="NAME=TEXT", help="An attribute; may be repeated.")
@compression_option
@click.option("--overwrite", is_flag=True, help="Replace a store that is already at PATH.")
def create_command(
    path: str, dtype: str, fillvalue: str | None, attrs: tuple[str, ...], compression: str, **options: Any
) -> None:
    """Lay out an empty store for independent writers.

    PATH is a folder, or a template such as 'dir/name_{}.h5'. Each job then fills a partition with
    Store(PATH).write(index, block), and needs no scheduler. If the command is interrupted, the same
    command finishes it.
    """
    try:
        store = h5d.create(
            path,
            dtype=dtype,
            fillvalue=_fillvalue(fillvalue, dtype),
            attrs=_attrs(attrs),
            compression=codec_of(compression),
            **options,
        )
    except h5d.ExistsError as error:
        # The API's message suggests mode=, which is no option.
        with suppress(h5d.NotFoundError, h5d.FormatError):
            raise h5d.ExistsError(
                f"A store is already at {h5d.Store(path).path}; remove it, or pass --overwrite."
            ) from error
        raise
    say(f"Created {summary(store)}.")


@click.command("convert")
@click.argument("paths", metavar="INPUT... OUT", nargs=-1, required=True)
@click.option("--name", metavar="NAME", help="The dataset or variable to take, where there are several.")
@click.option("--source", metavar="NAME", help="The source to take from a European XFEL run.")
@click.option("--key", metavar="NAME", help="The key of that source, such as image.data.")
@click.option(
    "--partition-size",
    type=PartitionSizeType(),
    help="Rows per partition; a size for each axis such as 10,512,512, where -1 is all of it; or 'blocks', "
    "for the blocks that the input is read in.  [default: a store's own; for a file about 32 MiB]",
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
@click.option("--overwrite", is_flag=True, help="The same as --mode w.")
@version_option
@scheduler_options
def convert_command(
    paths: tuple[str, ...],
    name: str | None,
    source: str | None,
    key: str | None,
    compression: str,
    version: str | None,
    **options: Any,
) -> None:
    """Make a store of HDF5 files or an XFEL run.

    Several INPUTs are joined on axis 0 in the order given; a folder or a quoted glob in natural order, with
    2 before 10. A store or merged file keeps its variables, groups, IDs, flags and attributes. From a
    European XFEL run, --source and --key make a store labelled with train IDs.
    """
    from dask_h5dist import xfel

    *inputs, out = paths
    if not inputs:
        raise click.UsageError("Give the input, and then the path of the new store.")
    options["compression"] = codec_of(compression)
    if (source is None) != (key is None) or (source is not None and name is not None):
        raise click.UsageError("Give --source and --key together, and without --name.")
    if source is not None and version is not None:
        raise click.UsageError("A European XFEL run has no versions; leave out --at.")
    if source is not None and key is not None:
        store = xfel.open_run(inputs)[source, key].store(out, **options)
    elif name is None and xfel.is_run(inputs[0]):
        raise click.UsageError(
            f"{inputs[0]} is a European XFEL run; choose --source and --key from `h5dist info --json`."
        )
    else:
        store = h5d.convert(inputs, out, name, version=version, **options)
    say(f"Stored {summary(store)}.")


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
@click.option("--plain", is_flag=True, help="Write the netCDF file that xarray would, without flags.")
@click.option(
    "--unlimited-dim",
    "unlimited_dims",
    metavar="NAME",
    multiple=True,
    help="Make it unlimited; may be repeated.",
)
@version_option
@scheduler_options
def merge_command(path: str, out: str | None, compression: str, **options: Any) -> None:
    """Merge a store into one HDF5 file.

    Without OUT, the store's master itself becomes the merged file. IDs, flags and attributes are kept, and
    unwritten rows are refused. If the merge is interrupted, the same command finishes it.
    """
    options["unlimited_dims"] = options["unlimited_dims"] or None
    merged = h5d.merge(path, out, compression=codec_of(compression), **options)
    size = f" ({size_text(merged.stat().st_size)})" if isinstance(merged, Path) else ""
    say(f"Merged into {merged}{size}.")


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
