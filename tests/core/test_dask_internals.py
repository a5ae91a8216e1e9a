"""What `_dask/compat.py` assumes of Dask's private API. A failure here means that Dask has changed."""

import ast
import re
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr

import dask_h5dist
from dask_h5dist._dask import compat

PRIVATE = re.compile(
    r"\._meta$|\.dask$|^da\.core\b|^dask\.(_|layers|blockwise|array\.(_|optimization))|Layer$"
)


def test_no_other_file_uses_it():
    for path in set(Path(dask_h5dist.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                assert not PRIVATE.search(ast.unparse(node)), (path, node.lineno)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("dask."):
                assert not any(PRIVATE.search(f"{node.module}.{a.name}") for a in node.names), path


def test_meta_has_the_type_of_the_blocks():
    assert type(compat.meta_of(da.ma.masked_less(da.ones(2), 0))) is np.ma.MaskedArray


def test_an_array_from_memory_is_one_materialized_layer():
    array = da.from_array(np.arange(4), chunks=2)
    assert compat.is_from_memory(array)
    assert not compat.is_from_memory(array + 1)


def test_elemwise_is_still_there():
    assert compat.elemwise(np.add, da.ones(2), 1).compute().tolist() == [2, 2]


def test_xarray_takes_a_subclass_for_an_array():
    array = compat.ArraySubclass._adopt(da.ones(2))
    assert type(array) is compat.ArraySubclass
    assert xr.Dataset({"a": ("x", array), "b": ("x", da.ones(2))}).compute().a.sum() == 2


def test_recipes_are_made_only_for_wanted_blocks_and_fuse():
    made = []

    def recipe(position):
        made.append(position)
        return position[0]

    ones = da.ones(4, chunks=1) * 1
    array = compat.map_recipes(np.add, recipe, ones.chunks, ones.dtype, "added", [ones])
    assert compat.block_keys(array) == [("added", n) for n in range(4)]
    assert len(compat.optimize_arrays(array.dask, [("added", 2)])) <= 2  # One task, and perhaps its alias.
    assert set(made) == {(2,)}


def test_a_lazy_result_is_optimized_as_an_array():
    array = (da.ones(2) + 1) * 2
    keys = compat.block_keys(array)
    lazy = compat.lazy_result("total", {"total": (np.sum, keys[0])}, [array])
    assert len(lazy.__dask_optimize__(lazy.dask, ["total"])) < len(lazy.dask)
    assert lazy.compute() == 8
