import h5py
import numpy as np

import dask_h5dist as h5d


def test_each_dataset_says_which_reader_it_takes(values):
    with h5py.File("source.h5", "w") as file:
        file.create_dataset("x", data=values, compression="lzf")
    with h5py.File("all.h5", "w") as file:
        file.create_dataset("coded", data=values, chunks=(2, 3), shuffle=True, compression="gzip")
        file.create_dataset("scaled", data=values, scaleoffset=2)
        file.create_dataset("exotic", (4,), "i1", chunks=(4,), compression=65000, allow_unknown_filter=True)
        file["flat"], file["words"] = values, ["a", "b"]
        file["linked"] = h5py.ExternalLink("source.h5", "x")
        file["broken"] = h5py.ExternalLink("absent.h5", "x")
        for name, source, dtype in [
            ("whole", "source.h5", "f4"),
            ("cast", "source.h5", "i1"),
            ("lost", "absent.h5", "f4"),
        ]:
            layout = h5py.VirtualLayout(values.shape, dtype)
            layout[:] = h5py.VirtualSource(source, "x", values.shape)
            file.create_virtual_dataset(name, layout)
    found = {entry.name: entry for entry in h5d.list_datasets("all.h5")}
    expected = {
        "coded": ("fast", "parallel"),
        "flat": ("fast", "contiguous"),
        "linked": ("fast", "parallel"),
        "whole": ("fast", "resolved to its 1 source"),
        "scaled": ("h5py", "scaleoffset"),
        "words": ("h5py", "variable-length"),
        "cast": ("h5py", "only HDF5"),
        "exotic": ("none", "65000"),
        "broken": ("none", "absent.h5"),
        "lost": ("none", "absent.h5"),
    }
    assert found.keys() == expected.keys()
    for name, (reader, words) in expected.items():
        assert found[name].reader == reader and words in found[name].reason, found[name]
    coded = found["coded"]
    assert (coded.shape, coded.dtype, coded.chunks, coded.filters) == (
        (10, 3),
        "f4",
        (2, 3),
        ("shuffle", "gzip"),
    )
    assert found["whole"].filters == ("lzf",)


def test_a_store_lists_its_own_types():
    h5d.store(
        {"when": np.arange(2).astype("M8[s]"), "who": ["a", "b"]}, "run", ids=[1, 2], compression="zstd"
    )
    assert [(e.name, str(e.dtype), e.filters, e.reader) for e in h5d.list_datasets("run")] == [
        ("when", "datetime64[s]", ("shuffle", "zstd", "fletcher32"), "fast"),
        ("who", "<U1", (), "h5py"),
        ("sample", "int64", ("shuffle", "gzip"), "fast"),
    ]
