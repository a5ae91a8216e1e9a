"""What the examples in docstrings may take for granted: `h5d`, `np`, `da` and an empty folder."""

import dask.array as da
import numpy as np
import pytest

import dask_h5dist as h5d


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(h5d=h5d, np=np, da=da)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
