"""The public API as lines of text. `python -m tests.surface` prints them."""

import abc
import importlib
import inspect

import click
import xarray as xr

from dask_h5dist._cli import main

MODULES = ["", ".errors", ".mapreduce", ".objects", ".skerch", ".structured", ".training", ".xfel"]
# Some versions of Python add these by themselves, or they serve pickle, which has its own test.
INCIDENTAL = {"__annotate_func__", "__getstate__", "__replace__", "__setstate__", "__subclasshook__"}


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("dask_h5dist")


def signature_of(value):
    """Without annotations; None for what is not a function of ours, since another package's may change."""
    if not ((inspect.isfunction(value) or inspect.ismethod(value)) and is_ours(value)):
        return None
    signature = inspect.signature(value)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def line(name, value):
    return f"{name}{signature_of(value) or ''}"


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


def special_methods(path, cls):
    """The constructor and the other dunder methods that we define."""
    bases = list(filter(is_ours, cls.__mro__))
    for name in sorted({name for base in bases for name in vars(base)} - INCIDENTAL):
        if name.startswith("__") and name.endswith("__") and inspect.isroutine(getattr(cls, name)):
            yield line(f"{path}.{name}", getattr(cls, name))


def exports():
    for suffix in MODULES:
        module = importlib.import_module(f"dask_h5dist{suffix}")
        for name in module.__all__:
            yield f"h5d{suffix}.{name}", getattr(module, name)


def classes():
    """Each class once, under its first name."""
    paths = {}
    for path, value in exports():
        if inspect.isclass(value):
            paths.setdefault(value, path)
    return {path: cls for cls, path in paths.items()}


def surface():
    for path, value in exports():
        yield line(path, value)
        if inspect.isclass(value):
            yield from members(path, value)
    yield from members("xarray.Dataset.h5dist", xr.Dataset.h5dist)
    for name, command in main.commands.items():
        options = (p.opts if isinstance(p, click.Option) else [p.name.upper()] for p in command.params)
        yield " ".join(["h5dist", name, *(flag for flags in options for flag in flags)])
    yield from members("xarray.DataArray.h5dist", xr.DataArray.h5dist)
    for path, cls in classes().items():
        yield from special_methods(path, cls)
        for base in cls.__mro__[1:-1]:
            if base is abc.ABC and base not in cls.__bases__:  # A private base's, and no promise.
                continue
            if issubclass(base, BaseException) or not is_ours(base):
                yield f"{path} derives from {base.__name__}"
    engine = type(xr.backends.list_engines()["h5dist"])
    for name in ("open_dataset", "open_datatree", "open_groups_as_dict"):
        signature = signature_of(getattr(engine, name))
        public = [p for p in signature.parameters.values() if not p.name.startswith("_")]
        yield f"xarray.engine.{name}{signature.replace(parameters=public)}"


if __name__ == "__main__":
    print(*surface(), sep="\n")
