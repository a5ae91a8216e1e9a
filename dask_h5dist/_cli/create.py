"""`h5dist create`."""

from contextlib import suppress
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import ShapeType, chunks_option, codec_of, compression_option
from dask_h5dist._cli.output import say, summary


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
@click.option("--partition-size", type=int, required=True, metavar="ROWS", help="Rows per partition.")
@click.option("--dim", metavar="NAME", help="The name of axis 0.  [default: sample]")
@chunks_option
@click.option("--fillvalue", metavar="VALUE", help="What unwritten cells read as, where that is allowed.")
@click.option("--attr", "attrs", multiple=True, metavar="NAME=TEXT", help="An attribute; may be repeated.")
@compression_option
def create_command(
    path: str, dtype: str, fillvalue: str | None, attrs: tuple[str, ...], compression: str, **options: Any
) -> None:
    """Lay out an empty store for independent writers.

    PATH is a folder, or a template such as 'dir/name_{}.h5'. Each job then fills a partition with
    Store(PATH).write(index, block), and needs no scheduler. An existing store is refused; if the command
    is interrupted, the same command finishes it.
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
        with suppress(h5d.NotFoundError, h5d.FormatError):  # The core's refusal names modes that we lack.
            raise h5d.ExistsError(
                f"A store is already at {h5d.Store(path).path}; remove it, or choose another path."
            ) from error
        raise
    say(f"Created {summary(store)}.")
