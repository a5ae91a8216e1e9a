"""`h5dist info`."""

import dataclasses
import itertools
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import dask_h5dist as h5d
from dask_h5dist._cli.options import group_option, json_option, version_option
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
    total, paths = 0, {store.master, *(partition.path for partition in store.partitions)}
    if not (store.merged or store.group):  # Groups and large static variables have numbered partitions.
        before, _, after = map(re.escape, store.master.name.rpartition("ALL"))
        numbered = re.compile(f"{before}s[0-9]+_[0-9]+-[0-9_-]+{after}")
        paths.update(path for path in store.master.parent.iterdir() if numbered.fullmatch(path.name))
    for path in paths:
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def _static_variables(store: "h5d.Store", version: str | None) -> list[dict[str, Any]]:
    prefix, below = f"{store.group}/" if store.group else "", tuple(f"{path}/" for path in store.groups)
    others, statics = {*store.variables, store.dim, "flags"}, []
    for entry in h5d.list_datasets(store.master, version=version):
        name = entry.name.removeprefix(prefix)
        if entry.name.startswith(prefix) and name not in others and not name.startswith(below):
            statics.append({"name": name, "shape": entry.shape, "dtype": entry.dtype})
    return statics


def _grids(store: "h5d.Store") -> dict[str, list[int]]:
    """For each variable that is cut on more than its rows, the number of partitions along each axis."""
    regions: dict[str, list[tuple[slice, ...]]] = {}
    for partition in store.partitions:
        for name in partition.variables:
            regions.setdefault(name.removeprefix(store.group).lstrip("/"), []).append(partition.region)
    grids = {}
    for name, variable in store.variables.items():
        counts = [len({cells.start for cells in axis}) for axis in zip(*regions.get(name, ()), strict=True)]
        counts += [1] * (len(variable.shape) - len(counts))
        if any(count > 1 and dim != store.dim for count, dim in zip(counts, variable.dims, strict=False)):
            grids[name] = counts
    return grids


def _groups(store: "h5d.Store", version: str | None) -> list[dict[str, Any]]:
    groups = [h5d.Store(store.master, version, group=f"{store.group}/{path}") for path in store.groups]
    return [{"name": g.group, "rows": len(g), "dim": g.dim, "variables": list(g.variables)} for g in groups]


def _span_of_ids(store: "h5d.Store") -> dict[str, Any] | None:
    ids = store.ids
    if ids is None or not len(ids):
        return None
    if ids.dtype.kind in "iuf":  # They may count the dates of a climate calendar.
        with suppress(h5d.H5DistError):  # Without cftime, the numbers are all that can be shown.
            ends = h5d.open_dataset(store, store.dim, rows=[0, -1], unwritten="allow")[store.dim].values
            if ends.dtype.kind in "OMm":
                calendar = getattr(ends[0], "calendar", None)
                kind = f"{calendar} calendar" if calendar else ends.dtype
                return {"dtype": kind, "first": ends[0], "last": ends[-1]}
    return {"dtype": ids.dtype, "first": ids[0], "last": ids[-1]}


def _of_store(store: "h5d.Store", version: str | None) -> _Report:
    span, attrs, variables = _span_of_ids(store), store.attrs, store.variables.values()
    kind = "merged file" if store.merged else "store"
    # An older version shares its files with others, so it has no size of its own.
    has_size = version is None and isinstance(store.master, Path)
    size, count = _bytes_on_disk(store) if has_size else None, len(store.partitions)
    statics, grids, groups = _static_variables(store, version), _grids(store), _groups(store, version)
    history = store.history()
    tags = [tag for entry in history if entry.version == store.version for tag in entry.tags]
    data = {
        "kind": kind,
        "path": store.master if store.merged else store.path,
        "rows": len(store),
        "dim": store.dim,
        "partitions": count,
        "compression": store.compression,
        "bytes": size,
        "variables": [dataclasses.asdict(variable) for variable in variables],
        "static_variables": statics,
        "ids": span,
        "attrs": attrs,
        "grids": grids,
        "group": store.group,
        "groups": groups,
        "version": store.version,
        "tags": tags,
    }
    codec = store.compression or "uncompressed"
    facts = [
        ("rows", f"{len(store):,} along {store.dim}, in {counted(count, 'partition')}"),
        ("codec", codec) if size is None else ("size", f"{size_text(size)} on disk, {codec}"),
        *([("IDs", f"{span['first']} to {span['last']} ({span['dtype']})")] if span else []),
    ]
    if len(history) > 1 or tags:
        names = f" ({', '.join(tags)})" if tags else ""
        facts.append(("version", f"{store.version}{names}, of {len(history):,} kept"))
    cuts = {name: f"grid {' x '.join(map(str, counts))}" for name, counts in grids.items()}
    columns = [
        (v.name, v.dtype, v.shape, ", ".join(v.dims), f"chunks {v.chunks}", cuts.get(v.name, ""))
        for v in variables
    ]
    columns += [(each["name"], each["dtype"], each["shape"], "", "", "") for each in statics]
    title = f"{kind} {data['path']}" + (f", group {store.group}" if store.group else "")
    lines = [title, *table_lines(facts, "  "), "variables", *table_lines(columns, "  ")]
    if groups:
        rows = [(g["name"], counted(g["rows"], "row"), f"{', '.join(g['variables']):.80}") for g in groups]
        lines += ["groups", *table_lines(rows, "  ")]
    if attrs:
        shown = itertools.islice(attrs.items(), _MAX_ATTRS)
        lines += ["attributes", *table_lines([(key, f"{_plain(value)!r:.80}") for key, value in shown], "  ")]
        if len(attrs) > _MAX_ATTRS:
            lines.append(f"  and {len(attrs) - _MAX_ATTRS} more")
    return data, lines


def _of_files(paths: tuple[str, ...], version: str | None = None) -> _Report:
    entries, lines = h5d.list_datasets(paths, version=version), []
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
        return _of_store(store, None)
    if "://" in path:
        return _of_files((path,))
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
@version_option
@group_option
@json_option
def info_command(
    paths: tuple[str, ...], datasets: bool, version: str | None, group: str | None, as_json: bool
) -> None:
    """Describe a store, HDF5 files or an XFEL run.

    A store or merged file shows its variables, groups, IDs and attributes; a European XFEL run its sources
    and trains; an object file its tree. Other files, and several paths, show their datasets with the reader
    that each takes and why: "fast" decodes on all cores, "h5py" on one, and "none" cannot read it. The last
    line for a store or for files says whether the compiled kernel is in use.
    """
    if datasets or len(paths) > 1:
        if group is not None:
            raise click.UsageError("--group describes one store; give one PATH, without --datasets.")
        data, lines = _of_files(paths, version)
    elif version is None and group is None:
        data, lines = _report(paths[0])
    else:
        data, lines = _of_store(h5d.Store(paths[0], version, group=group), version)
    if data["kind"] not in ("run", "object"):
        data["gzip_coder"] = h5d.gzip_coder()
        lines.append(f"gzip coder: {data['gzip_coder']}")
    if as_json:
        click.echo(json.dumps(_plain(data), indent=2))
    else:
        say(*lines)
