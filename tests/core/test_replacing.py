"""`mode="w"` and `overwrite=True` mean the same wherever both are taken."""

import numpy as np
import pytest

import dask_h5dist as h5d

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def source(rows):
    return h5d.store(np.zeros(rows), f"source{rows}", mode="w").path


def in_transaction(rows, **options):
    with h5d.Store("out").transaction() as t:
        t.store(np.zeros(rows), **options)


WRITERS = {
    "store": lambda rows, **options: h5d.store(np.zeros(rows), "out", **options),
    "create": lambda rows, **options: h5d.create("out", rows, "f8", partition_size=2, **options),
    "convert": lambda rows, **options: h5d.convert(source(rows), "out", **options),
    "merge": lambda rows, **options: h5d.merge(source(rows), "out", **options),
    "shuffle": lambda rows, **options: h5d.shuffle(source(rows), "out", **options),
    "transaction": in_transaction,
}


@pytest.mark.parametrize("name", WRITERS)
def test_either_keyword_replaces(name):
    write = WRITERS[name]
    WRITERS["store" if name == "transaction" else name](2)
    with pytest.raises(h5d.ExistsError):
        write(3)
    with pytest.raises(h5d.ArgumentError, match="mode='a'"):
        write(3, mode="a", overwrite=True)
    for rows, options in [(4, {"mode": "w"}), (5, {"overwrite": True})]:
        write(rows, **options)
        assert h5d.read("out", unwritten="allow").tolist() == [0] * rows


def test_a_layout_that_replaces_a_store_is_unwritten_and_can_be_filled():
    h5d.store(np.arange(4), "out", partition_size=2)
    s = h5d.create("out", 4, "i8", partition_size=2, overwrite=True)
    assert len(s.pending()) == 2 and all(partition.path.exists() for partition in s.partitions)
    s.write(1, [7, 8])
    assert h5d.read("out", unwritten="drop").tolist() == [7, 8]
    assert len(h5d.create("out", 4, "i8", partition_size=2, overwrite=True).pending()) == 2
