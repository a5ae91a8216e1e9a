"""Options that several commands share."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

CODECS = ("gzip", "zstd", "lzf", "lz4", "bitshuffle", "none")
_CONNECT_SECONDS = 10

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs to read.")
# `--version` is the package's.
version_option = click.option(
    "--at", "version", metavar="VERSION", help="A version from `h5dist log`, or a tag.  [default: the newest]"
)
group_option = click.option("--group", metavar="GROUP", help="A group of the store, in place of its root.")
compression_option = click.option(
    "--compression",
    type=click.Choice(CODECS),
    default="gzip",
    show_default=True,
    help="Every HDF5 reader has gzip.",
)


def codec_of(choice: str) -> Any:
    """The `compression=` argument for a choice on the command line."""
    return None if choice == "none" else choice


class ShapeType(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Lengths separated by commas."""

    name = "shape"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        if isinstance(value, tuple):
            return value
        parts = [part.strip() for part in value.strip("()[] ").removesuffix(",").split(",")]
        if not all(part.isdecimal() and len(part) < 19 for part in parts):
            self.fail(f"{value!r}; expected lengths separated by commas, such as 100,200.", param, ctx)
        return tuple(map(int, parts))


class PartitionSizeType(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A number of rows, a size for each axis, or the word "blocks"."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str) or value == "blocks":
            return value
        try:
            sizes = tuple(map(int, value.strip("()[] ").removesuffix(",").split(",")))
        except ValueError:
            self.fail(f"{value!r}; expected rows, or a size for each axis such as 10,512,512.", param, ctx)
        return sizes if len(sizes) > 1 else sizes[0]


chunks_option = click.option(
    "--chunks",
    type=ShapeType(),
    callback=lambda _ctx, _param, sizes: sizes[0] if sizes and len(sizes) == 1 else sizes,
    help="HDF5 chunks; one number counts whole rows.  [default: about 1 MiB]",
)


@contextmanager
def _local_cluster(workers: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            # A failed task is reported once, by the command, and not by the worker as well.
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _remote_cluster(address: str) -> Any:
    from distributed import Client

    try:
        # A client that fails to connect would otherwise stay the default, and hang all later work.
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"No Dask scheduler answers at {address} ({error}); expected an address such as tcp://host:8786."
        ) from error


@contextmanager
def connected(address: str | None, workers: int | None) -> Iterator[Any]:
    """The `scheduler=` argument that the options stand for: a client, or None for this process's threads."""
    if address is not None and workers is not None:
        raise click.UsageError("Give --scheduler or --workers, not both.")
    if address is None and workers is None:
        yield None
        return
    import dask
    from distributed import KilledWorker

    with _local_cluster(workers or 1) if address is None else _remote_cluster(address) as client:
        try:
            with dask.config.set(scheduler=client):
                yield client
        except KilledWorker as error:
            raise click.ClickException(
                f"Workers kept dying in the task {error.task}; give them more memory, and run it again."
            ) from error


def scheduler_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--scheduler` and `--workers`. The function gets `scheduler`, ready to pass to the API."""

    @click.option("--scheduler", metavar="ADDRESS", help="Work on the Dask cluster at this address.")
    @click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Work on N local processes. Without either option, threads do the work.",
    )
    @functools.wraps(function)
    def run(*args: Any, scheduler: str | None, workers: int | None, **options: Any) -> Any:
        with connected(scheduler, workers) as client:
            return function(*args, scheduler=client, **options)

    return run
