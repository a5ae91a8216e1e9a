"""`h5dist info`."""

import dataclasses
import itertools
import json
import math
from contextlib import suppress
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import json_option
from dask_h5dist._cli.output import counted, say, size_text, table_lines

_MAX_ATTRS = 30
_Report = tuple[dict[str, Any], list[str]]  # The data for --json, and the lines of text.


def _plain(value: Any) -> Any:
    """A value in the types that strict JSON has; anything else as its text."""
    if getattr(getattr(value, "dtype", None), "kind", "O") in "biufU":
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_exact = (
        value is None or isinstance(value, str | int) or (type(value) is float and math.isfinite(value))
    )
    return value if is_exact else str(value)


def _bytes_on_disk(store: "h5d.Store") -> int:
    total = 0
    for path in {store.master, *(partition.path for partition in store.partitions)}:
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def _of_store(store: "h5d.Store") -> _Report:
    ids, attrs, variables = store.ids, store.attrs, store.variables.values()
    kind = "merged file" if store.merged else "store"
    size, count = _bytes_on_disk(store), len(store.partitions)
    span = None if ids is None or not len(ids) else {"dtype": ids.dtype, "first": ids[0], "last": ids[-1]}
    others = h5d.list_datasets(store.master)
    statics = [entry for entry in others if entry.name not in (*store.variables, store.dim, "flags")]
    data = {
        "kind": kind,
        "path": store.master if store.merged else store.path,
        "rows": len(store),
        "dim": store.dim,
        "partitions": count,
        "compression": store.compression,
        "bytes": size,
        "variables": [dataclasses.asdict(variable) for variable in variables],
        "static_variables": [{"name": e.name, "shape": e.shape, "dtype": e.dtype} for e in statics],
        "ids": span,
        "attrs": attrs,
    }
    facts = [
        ("rows", f"{len(store):,} along {store.dim}, in {counted(count, 'partition')}"),
        ("size", f"{size_text(size)} on disk, {store.compression or 'uncompressed'}"),
        *([("IDs", f"{span['first']} to {span['last']} ({span['dtype']})")] if span else []),
    ]
    columns = [(v.name, v.dtype, v.shape, ", ".join(v.dims), f"chunks {v.chunks}") for v in variables]
    lines = [f"{kind} {data['path']}", *table_lines(facts, "  "), "variables"]
    lines += table_lines([*columns, *((e.name, e.dtype, e.shape, "", "") for e in statics)], "  ")
    if attrs:
        shown = itertools.islice(attrs.items(), _MAX_ATTRS)
        lines += ["attributes", *table_lines([(key, f"{_plain(value)!r:.80}") for key, value in shown], "  ")]
        if len(attrs) > _MAX_ATTRS:
            lines.append(f"  and {len(attrs) - _MAX_ATTRS} more")
    return data, lines


def _of_files(paths: tuple[str, ...]) -> _Report:
    entries, lines = h5d.list_datasets(paths), []
    for file, group in itertools.groupby(entries, lambda entry: entry.file):
        rows: list[tuple[object, ...]] = [("dataset", "dtype", "shape", "chunks", "filters", "reader")]
        for e in group:
            known = ("-" if item is None else f"{item!s:.40}" for item in (e.dtype, e.shape, e.chunks))
            rows.append((e.name, *known, "+".join(e.filters) or "-", f"{e.reader}: {e.reason}"))
        lines += [f"file {file}", *table_lines(rows, "  ")]
    data = {"kind": "files", "datasets": [dataclasses.asdict(entry) for entry in entries]}
    return data, lines or [f"No dataset is in {', '.join(paths)}."]


def _report(path: str) -> _Report:
    try:
        store = h5d.Store(path)
    except (h5d.NotFoundError, h5d.FormatError):
        pass  # Not a store. If it is nothing else either, `_of_files` raises the error.
    else:
        return _of_store(store)
    from dask_h5dist import objects, xfel

    if xfel.is_run(path):
        run = xfel.open_run(path)
        return {"kind": "run", **run.summary()}, run.info().split("\n")
    if objects.is_object(path):
        tree = objects.describe(path).split("\n")
        return {"kind": "object", "tree": tree}, tree
    return _of_files((path,))


@click.command("info")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--datasets", is_flag=True, help="List the datasets, whatever kind of thing PATH is.")
@json_option
def info_command(paths: tuple[str, ...], datasets: bool, as_json: bool) -> None:
    """Describe a store, HDF5 files or an XFEL run.

    A store or merged file shows its variables, IDs and attributes; a European XFEL run its sources and
    trains; an object file its tree. Other files, and several paths, show their datasets with the reader
    that each takes and why: "fast" decodes on all cores, "h5py" on one, and "none" cannot read it.
    """
    data, lines = _of_files(paths) if datasets or len(paths) > 1 else _report(paths[0])
    if as_json:
        click.echo(json.dumps(_plain(data), indent=2))
    else:
        say(*lines)
