"""Imports point one way, only the storage layer calls the file system, and private API has its places."""

import ast
import functools
import graphlib
import re
from pathlib import Path

import dask.array as da
import h5py
import pytest
import xarray as xr

import dask_h5dist

PACKAGE = Path(dask_h5dist.__file__).parent
LAYERS = [
    ("errors",),
    ("_model",),
    ("_format",),
    ("_io", "_codecs"),
    ("_hdf5",),
    ("_read", "_objects"),
    ("_store",),
    ("_inputs",),
    ("_dask",),
    ("_xarray",),
    ("_api",),
    ("_to_hdf5",),
    ("_draft",),
    ("_netcdf",),
    ("_merge", "_shuffle"),
    ("_copy",),
    ("structured",),
    ("mapreduce", "objects", "skerch", "training", "xfel"),
    ("_cli",),
    ("__main__",),
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
NO_DASK = {"dask", "distributed", "xarray"}
FORBIDDEN = {
    **dict.fromkeys(("_model", "_io", "_codecs"), NO_DASK | {"h5py"}),
    **dict.fromkeys(("_hdf5", "_read", "_store", "_inputs"), NO_DASK),
    "_objects": {"dask", "distributed"},
    "_dask": {"h5py", "xarray"},
}

# What of these modules only handles names, or has nothing to do with files.
HARMLESS = re.compile(
    r"os\.(PathLike|SEEK_\w+|environ|fs(de|en)code|fspath|getpid|pathsep|register_at_fork|sched_\w+|urandom"
    r"|path(\.(abspath|basename|dirname|expanduser|isabs|join|relpath|split))?)|glob\.escape|io\.BytesIO"
)
FILE_MODULES = {"os", "shutil", "glob", "tempfile", "io"}
FILE_METHODS = {
    "exists",
    "is_file",
    "is_dir",
    "is_symlink",
    "stat",
    "lstat",
    "unlink",
    "mkdir",
    "rmdir",
    "touch",
}
FILE_METHODS |= {
    "read_text",
    "read_bytes",
    "write_text",
    "write_bytes",
    "iterdir",
    "glob",
    "rglob",
    "resolve",
}
FILE_METHODS |= {"samefile", "fromfile", "tofile"}


@functools.cache
def nodes_of(path):
    kinds = ast.Import | ast.ImportFrom | ast.Attribute | ast.Call | ast.FunctionDef
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def imports():
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in nodes_of(path):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def test_layers():
    for module, target in imports():
        layer, parts = [*module.split("."), None][1], target.split(".")
        assert parts[0] not in FORBIDDEN.get(layer, ()), (module, target)
        if layer in RANK and parts[0] == "dask_h5dist" and parts[1:] and parts[1] in RANK:
            assert parts[1] == layer or RANK[parts[1]] < RANK[layer], (module, target)
            if layer == "_cli" and parts[1] != "_cli":
                assert not any(part.startswith("_") for part in parts), (module, target)


def test_no_cycles():
    pairs = list(imports())
    graph = {module: set() for module, _ in pairs}
    for module, target in pairs:
        home = target if target in graph else target.rpartition(".")[0]
        if home in graph and home not in (module, "dask_h5dist"):
            graph[module].add(home)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_every_package_has_a_layer():
    names = {path.stem for path in PACKAGE.iterdir() if path.is_dir() or path.suffix == ".py"}
    assert names - {"__init__", "__pycache__"} == set(RANK)


def is_harmless(text):
    return HARMLESS.fullmatch(text) or text.startswith("os.environ.")


def file_system_calls(path):
    for node in nodes_of(path):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in FILE_MODULES:
            yield from (
                name for alias in node.names if not is_harmless(name := f"{node.module}.{alias.name}")
            )
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name | ast.Attribute):
            text = ast.unparse(node)
            if text.partition(".")[0] in FILE_MODULES and not is_harmless(text):
                yield text
        if isinstance(node, ast.Call):
            owner, _, name = ast.unparse(node.func).rpartition(".")
            ours_or_h5py = re.search(r"^(storage|disk|h5py\..*)$|links$", owner)
            if (owner, name) == ("", "open") or (owner and name in FILE_METHODS and not ours_or_h5py):
                yield ast.unparse(node.func)


def test_only_the_storage_layer_calls_the_file_system():
    # The command is a user of the public API, and shared memory is a file without a name.
    exempt = ("_io/", "_cli/", "_read/shared_memory.py")
    for path in PACKAGE.rglob("*.py"):
        if not path.relative_to(PACKAGE).as_posix().startswith(exempt):
            assert not list(file_system_calls(path)), path


# The packages and modules that may go round the storage interface, and so need a mounted file system.
MAY_USE_DISK = (
    "_io",
    "_store",
    "_merge",
    "_shuffle",
    "_to_hdf5",
    "_draft",
    "_netcdf",
    "_copy",
    "_objects",
    "_dask.memory",  # The kernel's memory limits.
    "_hdf5.disk_space",  # Edits in place.
    "_hdf5.handles",  # Which files h5py has open.
    "objects._dask",  # Whether an open file is still at its path.
    "objects._files",  # Creates the folder of a dump.
)


def test_only_listed_modules_go_round_the_storage_interface():
    allowed = tuple(f"dask_h5dist.{name}." for name in MAY_USE_DISK)
    users = {module for module, target in imports() if re.match(r"dask_h5dist\._io\.(disk|local)\b", target)}
    assert {module for module in users if not f"{module}.".startswith(allowed)} == set()


# By the one module that may use them: a library's internal modules, and the classes whose instances we hold.
PRIVATE_API = {
    "_dask.compat": (r"(dask|distributed)\.(.*\b_|layers|blockwise|array\.optimization)", [da.Array]),
    "_hdf5.handles": (r"h5py\.(.*\b_)", [h5py.File, h5py.Dataset]),
    "_xarray.compat": (
        r"xarray\.(.*\b_|core|coding|conventions|namedarray|structure|backends\.[a-z])",
        [xr.Variable, xr.DataArray, xr.Dataset],
    ),
}


@functools.cache
def private_attributes():
    """Those of other objects than `self`, unless the package or a named tuple defines the same name."""
    used, defined = [], {"_replace"}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in nodes_of(path):
            if isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr):
                if ast.unparse(node.value) != "self":
                    used.append((module, node.attr))
                elif isinstance(node.ctx, ast.Store):
                    defined.add(node.attr)
    return [(module, name) for module, name in used if name not in defined]


@pytest.mark.parametrize("home", PRIVATE_API)
def test_private_api_is_used_in_one_module(home):
    modules, classes = PRIVATE_API[home]
    uses = [(module, target) for module, target in imports() if re.match(modules, target)]
    uses += [use for use in private_attributes() if any(hasattr(cls, use[1]) for cls in classes)]
    assert {module for module, _ in uses} == {f"dask_h5dist.{home}"}, uses
