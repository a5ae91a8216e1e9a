"""Every public name is a promise. `public.txt` lists them: lines may be added or grow, but never go."""

import importlib
import inspect
from pathlib import Path

import click
import xarray as xr

import dask_h5dist
from dask_h5dist._cli import main

MODULES = ["", ".errors", ".mapreduce", ".objects", ".skerch", ".structured", ".training", ".xfel"]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("dask_h5dist")


def line(name, value):
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return name
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def documented(cls):
    """The names under "Attributes", which covers those that only instances have."""
    section = inspect.getdoc(cls).partition("Attributes\n----------\n")[2].partition("\n\n")[0]
    heads = (entry.partition(" :")[0] for entry in section.splitlines() if not entry.startswith(" "))
    return {name for head in heads for name in head.split(", ")}


def members(path, cls):
    bases = list(filter(is_ours, cls.__mro__))
    for name in sorted({name for base in bases for name in vars(base)} | documented(cls)):
        if not name.startswith("_"):
            yield line(f"{path}.{name}", getattr(cls, name, None))


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"dask_h5dist{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"h5d{suffix}.{name}"
            yield line(path, value)
            if inspect.isclass(value):
                yield from members(path, value)
    yield from members("xarray.Dataset.h5dist", xr.Dataset.h5dist)
    for name, command in main.commands.items():
        options = (p.opts if isinstance(p, click.Option) else [p.name.upper()] for p in command.params)
        yield " ".join(["h5dist", name, *(flag for flags in options for flag in flags)])


def test_public_names_are_those_listed():
    assert list(surface()) == Path(__file__).with_name("public.txt").read_text().splitlines()


def test_no_other_module_looks_public():
    package = Path(dask_h5dist.__file__).parent
    modules = (path.relative_to(package).with_suffix("").parts for path in package.rglob("*.py"))
    names = {".".join(part for part in ("", *parts) if part != "__init__") for parts in modules}
    assert {name for name in names if "._" not in name} == set(MODULES)
