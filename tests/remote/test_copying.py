import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same, stored_chunks

VALUES = np.random.default_rng(0).integers(0, 99, (30, 5000))


def test_from_the_web(tmp_path, web):
    original = h5d.to_hdf5(VALUES, tmp_path / "in.h5", chunks=7)
    assert stored_chunks(h5d.copy(f"{web.url}/in.h5", tmp_path / "out.h5")) == stored_chunks(original)


def test_within_a_bucket(tmp_path, bucket):
    bucket.upload(h5d.to_hdf5(VALUES, tmp_path / "in.h5", chunks=7))
    for source, target in (("in.h5", "lz4.h5"), ("lz4.h5", "run"), ("run", "last.h5")):
        paths = bucket.text(source), bucket.text(target)
        assert_same(h5d.read(h5d.copy(*paths, compression="lz4", storage_options=bucket.options)), VALUES)
    with pytest.raises(h5d.ExistsError):
        h5d.copy(bucket.url("in.h5"), bucket.url("lz4.h5"))
