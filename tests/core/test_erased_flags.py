import h5py
import numpy as np
import pytest

import dask_h5dist as h5d


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("share", [1, 3])
def test_zeroed_flags_are_damage_and_not_unwritten_rows(tmp_path, merged, share):
    where = tmp_path / "s"
    store = h5d.store(np.arange(6), where, partition_size=3)
    store.set_flags(0, "bad")
    path = store.partitions[0].path
    if merged:
        h5d.merge(where, tmp_path / "m.h5")
        path = where = tmp_path / "m.h5"
    with h5py.File(path) as file:
        offset, size = file["flags"].id.get_offset(), file["flags"].id.get_storage_size()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(bytes(size // share))
    for unwritten in ("raise", "drop", "allow"):
        assert h5d.read(where, unwritten=unwritten).tolist() == [*range(6)]  # We take them from the index.
    assert {problem.kind for problem in h5d.Store(where).verify()} == {"damaged"}
    h5py.File(path, "r+").close()  # This removes the index.
    for unwritten in ("raise", "drop", "allow"):
        with pytest.raises(h5d.DamagedError, match="flags"):
            h5d.read(where, unwritten=unwritten)
    assert {problem.kind for problem in h5d.Store(where).verify()} == {"damaged"}
