"""`h5dist repair`."""

import click

import dask_h5dist as h5d
from dask_h5dist._cli.output import counted, say, summary


@click.command("repair")
@click.argument("path")
@click.option("--rows", type=click.IntRange(min=0), metavar="N", help="The store's length, if you know it.")
def repair_command(path: str, rows: int | None) -> None:
    """Rebuild a lost or unreadable master.

    It is made from the partitions, which are not changed; a sound master is left alone. The rows of a lost
    partition stay in the store, as damage, and make the exit code 1. Files of other stores and of
    unfinished jobs are left out.

    An append leaves earlier partitions untouched: if all partitions of the last append are lost with the
    master, only --rows can tell.
    """
    store = h5d.repair(path, rows=rows)
    say(f"The master is in order: {summary(store)}.")
    if damaged := store.status().damaged:
        raise click.ClickException(
            f"{counted(len(damaged), 'partition')} missing or damaged, the first being {damaged[0].path}; "
            "`h5dist verify` lists each with its remedy."
        )
