"""`h5dist status`, `verify` and `repair`."""

import dataclasses
import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import group_option, json_option, scheduler_options, version_option
from dask_h5dist._cli.output import counted, extent, say, summary, table_lines

_STATES = ("done", "pending", "damaged")
_MAX_RUNS = 12
_MAX_FLAGS = 20


def _runs(partitions: Sequence["h5d.Partition"]) -> str:
    """Indices such as `0-3,7`, the form that SLURM's `--array` takes."""
    runs: list[list[int]] = []
    for partition in partitions:
        if runs and runs[-1][1] == partition.index - 1:
            runs[-1][1] = partition.index
        else:
            runs.append([partition.index] * 2)
    shown = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MAX_RUNS]]
    return ",".join(shown) + (",..." if len(runs) > _MAX_RUNS else "")


def _shown(path: str, store: "h5d.Store") -> str:
    """A URL as it was typed may hold a password."""
    return str(store.path) if "://" in path else path


def _lines(path: str, status: "h5d.Status") -> list[str]:
    groups = {state: getattr(status, state) for state in _STATES}
    total = sum(map(len, groups.values()))
    lines = [f"{path}: {len(status.done):,} of {counted(total, 'partition')} done"]
    lines += table_lines([(s, f"{len(p):,}", f"[{_runs(p)}]" if p else "") for s, p in groups.items()], "  ")
    flags = Counter(status.flags).most_common(_MAX_FLAGS)
    lines += ["flags", *table_lines([(f"{flag:.60}", counted(rows, "row")) for flag, rows in flags], "  ")]
    if len(status.flags) > len(flags):
        lines.append(f"  and {len(status.flags) - len(flags):,} more")
    if status.damaged:
        lines.append("`h5dist verify` says what is wrong with the damaged ones.")
    return lines


def _json(status: "h5d.Status") -> str:
    indices = {state: [partition.index for partition in getattr(status, state)] for state in _STATES}
    return json.dumps({**indices, "flags": status.flags})


@click.command("status")
@click.argument("path")
@click.option("--watch", is_flag=True, help="Show each change, until no partition is pending.")
@click.option(
    "--interval",
    type=click.FloatRange(0, 86400, min_open=True),
    default=2.0,
    show_default=True,
    metavar="SECONDS",
    help="The pause between looks.",
)
@version_option
@group_option
@json_option
def status_command(
    path: str, watch: bool, interval: float, version: str | None, group: str | None, as_json: bool
) -> None:
    """Show done, pending and damaged partitions.

    It also counts the flags. It reads no data and takes no lock, so it is safe beside live writers;
    `h5dist verify` also finds corrupt chunks. An append or overwrite shows once it is whole. The exit code
    is 1 if a partition is damaged. Partitions of the groups below are listed only if they are not done.
    """
    store, shown = h5d.Store(path, version, group=group), None
    while True:
        status = store.status()
        if status != shown:
            if watch and not as_json and sys.stdout.isatty():
                click.clear()
            say(*([_json(status)] if as_json else _lines(_shown(path, store), status)))
            shown = status
        if not (watch and status.pending):
            break
        time.sleep(interval)
    if status.damaged:
        click.get_current_context().exit(1)


@click.command("verify")
@click.argument("path")
@version_option
@group_option
@json_option
@scheduler_options
def verify_command(path: str, version: str | None, group: str | None, as_json: bool, scheduler: Any) -> None:
    """Decode every chunk and list every problem.

    PATH is a store, a merged file or a dataset of skerch's. All groups are checked, in one version. The exit
    code is 1 if any rows are damaged or unwritten.
    """
    store = h5d.Store(path, version, group=group)
    problems, size = store.verify(scheduler=scheduler), extent(store)
    if as_json:
        report = {
            "path": store.master,
            "ok": not problems,
            "problems": list(map(dataclasses.asdict, problems)),
        }
        click.echo(json.dumps(report, indent=2, default=str))
    elif problems:
        say(*(f"{problem.kind}: {problem}" for problem in problems))
        say(f"{_shown(path, store)}: {counted(len(problems), 'problem')} among {size}.")
    else:
        say(f"{_shown(path, store)}: {size}, all sound.")
    if problems:
        click.get_current_context().exit(1)


@click.command("repair")
@click.argument("path")
@click.option("--rows", type=click.IntRange(min=0), metavar="N", help="The store's length, if you know it.")
def repair_command(path: str, rows: int | None) -> None:
    """Rebuild a lost or damaged master.

    It comes from its hidden copy if that is current, and otherwise from the partitions; a sound master is
    left alone. The rows of a lost partition stay in the store, as damage, and make the exit code 1. A
    warning names whatever is lost or left out, such as the files of other stores and of unfinished jobs.

    An append leaves earlier partitions untouched: if all partitions of the last append are lost with the
    master and its copy, only --rows can tell.
    """
    store = h5d.repair(path, rows=rows)
    say(f"The master is in order: {summary(store)}.")
    if damaged := store.status().damaged:
        raise click.ClickException(
            f"{counted(len(damaged), 'partition')} missing or damaged, the first being {damaged[0].path}; "
            "`h5dist verify` lists each with its remedy."
        )
