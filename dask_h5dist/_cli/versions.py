"""`h5dist log`, `tag`, `restore` and `vacuum`."""

import dataclasses
import json

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import json_option
from dask_h5dist._cli.output import counted, say, summary, table_lines


@click.command("log")
@click.argument("path")
@json_option
def log_command(path: str, as_json: bool) -> None:
    """List the versions of a store, newest first.

    A commit keeps the version before it, and the next job frees that. `h5dist tag` and
    `h5dist vacuum --keep` make versions stay. Times are local.
    """
    history = h5d.Store(path).history()
    if as_json:
        entries = [{**dataclasses.asdict(entry), "time": entry.time.isoformat()} for entry in history]
        click.echo(json.dumps(entries, indent=2))
        return
    rows = [
        (entry.version, f"{entry.time.astimezone():%Y-%m-%d %H:%M:%S}", ", ".join(entry.tags), entry.message)
        for entry in history
    ]
    say(*table_lines([("version", "time", "tags", "message"), *rows]))


@click.command("tag")
@click.argument("path")
@click.argument("name")
@click.argument("version", required=False)
@click.option("--delete", is_flag=True, help="Remove the tag. The next job may then free its version.")
def tag_command(path: str, name: str, version: str | None, delete: bool) -> None:
    """Name a version and keep it, or remove a tag.

    VERSION is one from `h5dist log`, or another tag; by default the newest.
    """
    if delete and version is not None:
        raise click.UsageError("With --delete, give no VERSION.")
    store = h5d.Store(path)
    if delete:
        store.untag(name)
        say(f"Removed the tag {name!r} of {store.path}.")
        return
    try:
        store.tag(name, version)
    except h5d.ExistsError as error:
        raise h5d.ExistsError(
            str(error).replace("untag it first.", "remove it first with --delete.")
        ) from error
    say(f"Tagged the version {h5d.Store(path, name).version} of {store.path} as {name!r}.")


@click.command("restore")
@click.argument("path")
@click.argument("version")
def restore_command(path: str, version: str) -> None:
    """Bring back the contents of a kept version.

    VERSION is one from `h5dist log`, or a tag. This commits a new version, in all groups, and copies no
    partition. The version that it replaces is kept until the next job.
    """
    store = h5d.Store(path)
    store.restore(version)
    say(f"Restored {version!r} as the version {store.version}: {summary(store)}.")


@click.command("vacuum")
@click.argument("path")
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    metavar="N",
    help="Never free the N newest versions, now or later. A new store keeps 1.",
)
def vacuum_command(path: str, keep: int | None) -> None:
    """Free old versions and the files of dead jobs.

    The newest version and those with a tag stay. A job that has died or failed cannot be resumed afterwards.
    """
    store = h5d.Store(path)
    before = {entry.version for entry in store.history()}
    if keep is not None:
        store.keep(keep)
    store.vacuum()
    kept = {entry.version for entry in store.history()}
    say(f"Freed {counted(len(before - kept), 'version')} of {store.path}, and kept {len(kept):,}.")
