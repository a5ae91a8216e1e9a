"""`h5dist verify`."""

import dataclasses
import json
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import json_option, scheduler_options
from dask_h5dist._cli.output import counted, say


@click.command("verify")
@click.argument("path")
@json_option
@scheduler_options
def verify_command(path: str, as_json: bool, scheduler: Any) -> None:
    """Decode every chunk and list every problem.

    PATH is a store, a merged file or a dataset of skerch's. The exit code is 1 if any rows are damaged or
    unwritten.
    """
    store = h5d.Store(path)
    problems = store.verify(scheduler=scheduler)
    size = f"{counted(len(store), 'row')} in {counted(len(store.partitions), 'partition')}"
    if as_json:
        report = {
            "path": store.master,
            "ok": not problems,
            "problems": list(map(dataclasses.asdict, problems)),
        }
        click.echo(json.dumps(report, indent=2, default=str))
    elif problems:
        say(*(f"{problem.kind}: {problem}" for problem in problems))
        say(f"{path}: {counted(len(problems), 'problem')} among {size}.")
    else:
        say(f"{path}: {size}, all sound.")
    if problems:
        click.get_current_context().exit(1)
