"""`h5dist status`."""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import json_option
from dask_h5dist._cli.output import counted, say, table_lines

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
    return ",".join(shown + ["..."] * (len(runs) > _MAX_RUNS))


def _lines(path: str, status: "h5d.Status") -> list[str]:
    groups = {state: getattr(status, state) for state in _STATES}
    total = sum(map(len, groups.values()))
    lines = [f"{path}: {len(status.done):,} of {counted(total, 'partition')} done"]
    lines += table_lines([(s, f"{len(p):,}", f"[{_runs(p)}]" if p else "") for s, p in groups.items()], "  ")
    flags = Counter(status.flags).most_common(_MAX_FLAGS)
    lines += ["flags", *table_lines([(f"{flag:.60}", counted(rows, "row")) for flag, rows in flags], "  ")]
    lines += [f"  and {len(status.flags) - len(flags):,} more"] * (len(status.flags) > len(flags))
    return lines + ["`h5dist verify` says what is wrong with the damaged ones."] * bool(status.damaged)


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
@json_option
def status_command(path: str, watch: bool, interval: float, as_json: bool) -> None:
    """Show done, pending and damaged partitions.

    It also counts the flags. It reads no data and takes no lock, so it is safe beside live writers;
    `h5dist verify` also finds corrupt chunks. An append or overwrite shows once it is whole. The exit code
    is 1 if a partition is damaged.
    """
    store, shown = h5d.Store(path), None
    while True:
        status = store.status()
        if status != shown:
            if watch and not as_json and sys.stdout.isatty():
                click.clear()
            say(*([_json(status)] if as_json else _lines(path, status)))
            shown = status
        if not (watch and status.pending):
            break
        time.sleep(interval)
    if status.damaged:
        click.get_current_context().exit(1)
