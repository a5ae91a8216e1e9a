"""Leaves by their paths: checking them, and going between flat and nested."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from dask_h5dist._dask.aligned import Shape, check_unknown_blocks, comparable, is_unknown
from dask_h5dist._dask.compat import meta_of, refuse_under_planning
from dask_h5dist._dask.table import bare, is_lazy
from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.values import plain_array
from dask_h5dist.errors import ArgumentError, UnsupportedError

Leaves: TypeAlias = dict[str, Any]
Attrs: TypeAlias = dict[str, dict[str, Any]]

_MAX_NAMES = 8


def as_leaf(value: Any, what: str) -> Any:
    """A Dask or NumPy array."""
    value = bare(value)
    if isinstance(meta_of(value) if is_lazy(value) else value, np.ma.MaskedArray):
        raise UnsupportedError(f"{what} is a masked array, whose mask would be lost; use its filled values.")
    if is_lazy(value):
        return value
    if not isinstance(value, np.ndarray | np.generic | list | range | int | float | complex | str | bytes):
        raise UnsupportedError(
            f"{what} is of type {type(value).__name__}; expected a Dask or NumPy array. "
            "h5d.load() makes one of a dataset or a store."
        )
    try:
        return plain_array(value, what)
    except UnsupportedError as error:
        raise ArgumentError(str(error)) from error


def check_labels_agree(values: Iterable[tuple[str, Any]]) -> None:
    """Arrays are matched by position, so refuse named xarray arrays that xarray would match otherwise."""
    seen: dict[Any, tuple[str, int]] = {}
    indexes: dict[Any, tuple[str, Any]] = {}
    remedy = "and arrays are matched by position here; align them, or pass their .data"
    for name, value in values:
        if not is_a(value, "xarray.DataArray", "xarray.Variable"):
            continue
        for axis, dim in enumerate(value.dims):
            other, other_axis = seen.setdefault(dim, (name, axis))
            if other_axis != axis:
                raise ArgumentError(f"{other!r} and {name!r} have {dim!r} on different axes, {remedy}.")
        for dim, index in getattr(value, "xindexes", {}).items():
            other, other_index = indexes.setdefault(dim, (name, index))
            if not index.equals(other_index):
                raise ArgumentError(f"{other!r} and {name!r} have different labels {dim!r}, {remedy}.")


def check_lengths_known(arrays: Iterable[Any], what: str) -> None:
    """Refuse unknown lengths under Dask's query planning, which cannot handle them."""
    if any(is_unknown(array.shape) for array in arrays):
        refuse_under_planning(f"{what} of unknown length", "index with mask.compute() instead")


def parent_paths(paths: Iterable[str]) -> set[str]:
    """The groups that contain these paths, at any depth."""
    return {path[:end] for path in paths for end, letter in enumerate(path) if letter == "/"}


@contextmanager
def noting_field(path: str) -> Iterator[None]:
    """Add the field's path to an error from NumPy or from the user's function."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note(f"This happened in the field {path!r}.")
        raise


def check_paths(paths: list[str]) -> None:
    if not paths:
        raise ArgumentError("The structure has no fields; expected at least one array.")
    groups = parent_paths(paths)
    seen: set[str] = set()
    for path in paths:
        if "" in path.split("/"):
            raise ArgumentError(f"A field is called {path!r}; expected names joined by single slashes.")
        if path in seen or path in groups:
            raise ArgumentError(f"{path!r} names two fields, or a field and a group; rename one.")
        seen.add(path)


def list_shapes(shapes: Mapping[str, Shape]) -> str:
    """Each shape with the names that have it."""
    names: dict[Shape, list[str]] = {}
    for name, shape in shapes.items():
        names.setdefault(comparable(shape), []).append(name)
    return "; ".join(
        f"{shapes[same[0]]} for {', '.join(same[:_MAX_NAMES])}{', ...' if len(same) > _MAX_NAMES else ''}"
        for same in names.values()
    )


def shared_ndim(leaves: Mapping[str, Any], ndim: Any, where: str = "") -> int:
    """The number of leading axes on which the leaves agree. By default, all those of the shortest."""
    shapes = {repr(path): leaf.shape for path, leaf in leaves.items()}
    ranks = [len(shape) for shape in shapes.values()]
    if ndim is None:
        # A scalar would agree with anything, and so hide every mismatch.
        ndim = min(ranks) or min(max(ranks), 1)
    elif not isinstance(ndim, int | np.integer) or isinstance(ndim, bool) or ndim < 0:
        raise ArgumentError(f"ndim={ndim!r}; expected the number of leading axes that the fields share.")
    if min(ranks) < ndim or len({comparable(shape[:ndim]) for shape in shapes.values()}) > 1:
        remedy = "Leave out the odd ones" + (" with names=[...]" if where else "")
        if ndim > 1 and len({comparable(shape[:1]) for shape in shapes.values()}) == 1:
            remedy += ", or pass ndim=1 if they share only their rows"
        raise ArgumentError(f"The fields{where} differ in shape: {list_shapes(shapes)}. {remedy}.")
    check_unknown_blocks(leaves, ndim)
    return int(ndim)


def below(flat: Mapping[str, Any], group: str) -> dict[str, Any]:
    """The entries at and below a path, named from there."""
    return {
        path[len(group) + 1 :]: value for path, value in flat.items() if f"{path}/".startswith(f"{group}/")
    }


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *groups, name = path.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[name] = value
    return tree


def nested_dtype(tree: Mapping[str, Any], ndim: int) -> DType:
    try:
        return np.dtype(
            [
                (name, nested_dtype(node, ndim))
                if isinstance(node, dict)
                else (name, node.dtype, node.shape[ndim:])
                for name, node in tree.items()
            ]
        )
    except (TypeError, ValueError) as error:
        raise UnsupportedError(
            f"NumPy has no record type for {list(tree)}: {error} Use to_dict()."
        ) from error
