import dask
import dask.array as da
import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist import mapreduce, structured
from tests.support import assert_same, flip_byte, run_python


def test_only_what_is_used_is_read(step, fields, decodes):
    s = structured.open(step, "/fields/")
    assert not decodes
    assert_same(s[2:][::-1][-2:].E.x, fields["E/x"][[3, 2]])
    assert len(decodes) == 1
    s.E[[0, 11]].compute()
    assert len(decodes) == 1 + 4


@pytest.mark.parametrize(
    ("distaxes", "split"), [("all", [0]), (1, [1]), (-1, [2]), ((1, 2), [1]), ((), []), ([2, 0], [0])]
)
def test_distaxes_are_the_only_axes_split(step, fields, distaxes, split):
    with dask.config.set({"array.chunk-size": "1kB"}):
        s = structured.open(step, "fields", distaxes)
    assert len({leaf.chunks for leaf in s.leaves.values()}) == 1
    found = [axis for axis, count in enumerate(s.rho.numblocks) if count > 1]
    assert found == ([1] if distaxes == (1, 2) else split)
    assert_same(s.E.y, fields["E/y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distaxes": 3}, "distaxes=3"),
        ({"distaxes": "first"}, "distaxes='first'"),
        ({"distaxes": (0, -3)}, "distinct"),
        ({"distaxes": 0, "chunks": (2, 2, 2)}, "not among the distaxes"),
        ({"group": "fields/rho"}, "is a dataset"),
        ({"group": "nothing"}, "no dataset at or below '/nothing'"),
        ({"names": ["fields/rho", "fields/B"]}, "'/fields/B'"),
        ({"names": []}, "names="),
        ({"ndim": 4}, "differ in shape"),
    ],
)
def test_bad_arguments_are_refused(step, options, message):
    with pytest.raises(h5d.H5DistError, match=message):
        structured.open(step, **options)


def test_unequal_datasets_are_named_and_can_be_left_out(step):
    with h5py.File(step, "a") as file:
        file["fields/B/x"] = np.ones((12, 7, 4))
    with pytest.raises(h5d.ArgumentError, match=r"step.h5.*\(12, 7, 4\) for 'B/x'.*'E/x'.*names="):
        structured.open(step, "fields")
    assert list(structured.open(step, "fields", names=["rho", "E"]).leaves) == ["rho", "E/x", "E/y"]
    assert structured.open(step, "fields", names="E/x").attrs_of("E") == {"kind": "electric"}
    assert structured.open(step, "fields", ndim=1).shape == (12,)


def test_links_are_followed_and_scales_are_not_fields(step, fields, tmp_path):
    with h5py.File(tmp_path / "view.h5", "w") as file:
        file["g/own"] = fields["rho"]
        file["g/hard"], file["g/soft"] = file["g/own"], h5py.SoftLink("own")
        file["g/far"] = h5py.ExternalLink("step.h5", "/fields/E")
        file["g/loop"], file["g/nowhere"], file["g/type"] = file["g"], h5py.SoftLink("/no"), np.dtype("f4")
        file["g/z"] = np.arange(6)
        file["g/z"].make_scale()
    s = structured.open(tmp_path / "view.h5", "g")
    assert list(s.leaves) == ["far/x", "far/y", "hard", "own", "soft"]
    assert_same(s.far.x, fields["E/x"])
    step.unlink()
    with pytest.raises(h5d.DamagedError, match=r"step\.h5"):
        structured.open(tmp_path / "view.h5", "g")


def test_files_are_joined(step, fields):
    assert_same(structured.open([step, step], "fields").rho, np.concatenate([fields["rho"]] * 2))


@pytest.mark.parametrize("distaxes", [0, 1, "all"])
def test_a_stored_structure_comes_back(step, fields, tmp_path, distaxes):
    s = structured.open(step, "fields", distaxes, chunks=3)
    h5d.store(s, tmp_path / "run", ids=np.arange(12) + 100)
    for path in (tmp_path / "run", h5d.merge(tmp_path / "run", tmp_path / "all.h5")):
        back = structured.open(path)
        assert (back.dtype, back.shape) == (s.dtype, s.shape)
        assert_same(np.asarray(back), np.asarray(s))
        assert back.attrs == {"time": 1.5} and back.E.attrs == {"kind": "electric"}
        assert structured.open(path, "E").attrs_of("x") == {"sim_unit": 2.5}
    assert back[1:].attrs_of("E/x") == {"sim_unit": 2.5} and (back * 2).attrs_of("E/x") == {}
    labelled = structured.open(tmp_path / "run", names=["sample", "rho"])
    h5d.store(labelled[labelled.sample > 109], tmp_path / "late")
    assert_same(structured.open(tmp_path / "late").sample, [110, 111])


def test_attributes_of_other_tools_can_be_stored(step, tmp_path):
    with h5py.File(step, "a") as file:
        file["fields"].attrs.update(comment=h5py.Empty("S1"), axes=["z", "y"], metric=np.eye(2))
    h5d.store(structured.open(step, "fields"), tmp_path / "run")
    attrs = structured.open(tmp_path / "run").attrs
    assert attrs["comment"].size == 0 and list(attrs["axes"]) == ["z", "y"]
    assert_same(attrs["metric"], np.eye(2))


def test_order_and_shared_axes_are_stored(tmp_path):
    s = structured.Structured({"z": np.ones((4, 3)), "a": np.ones((4, 2))}, ndim=1)
    h5d.store(s, tmp_path / "run")
    assert structured.open(tmp_path / "run").dtype == s.dtype


def test_ids_beside_images(tmp_path, decodes):
    ids, images = np.arange(16) * 3, np.arange(16 * 64, dtype="u2").reshape(16, 8, 8)
    h5d.store({"id": ids, "image": images}, tmp_path / "run", partition_size=4, chunks={"image": 1})
    s = structured.open(tmp_path / "run")
    decodes.clear()
    assert mapreduce.reduce(s.id, np.maximum).compute() == 45
    assert decodes == [4 * 8] * 4
    chosen = s[s.id % 15 == 0]
    assert_same(chosen.image, images[ids % 15 == 0])
    assert decodes.count(128) == 4
    h5d.store(chosen, tmp_path / "chosen")
    assert_same(np.asarray(structured.open(tmp_path / "chosen")), np.asarray(s)[ids % 15 == 0])


def test_masked_fields_with_unlike_blocks_keep_the_same_rows(tmp_path):
    s = structured.Structured({"a": da.arange(12, chunks=((2, 10),)), "b": da.arange(12, chunks=((9, 3),))})
    h5d.store(s[s.b % 2 == 0], tmp_path / "run")
    back = structured.open(tmp_path / "run").compute()
    assert back.a.tolist() == back.b.tolist() == [0, 2, 4, 6, 8, 10]


def test_damage_and_unwritten_rows_raise(step, tmp_path):
    flip_byte(step, "fields/rho")
    with pytest.raises(h5d.DamagedError):
        mapreduce.reduce(structured.open(step, "fields"), np.add).compute()
    store = h5d.create(tmp_path / "run", {"a": (4,), "b": (4,)}, "f4", partition_size=2)
    store.write(1, {"a": np.ones(2, "f4"), "b": np.zeros(2, "f4")})
    with pytest.raises(h5d.UnwrittenError):
        structured.open(tmp_path / "run").compute()
    assert structured.open(tmp_path / "run", unwritten="drop").compute().a.tolist() == [1, 1]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_joining_drops_no_field(order, tmp_path):
    h5d.store({"x": np.ones(2)}, tmp_path / "a")
    h5d.store({"x": np.ones(2), "y": np.ones(2)}, tmp_path / "b")
    paths = [tmp_path / name for name in order]
    with pytest.raises(h5d.ArgumentError, match=r"only one of them has \['y'\]"):
        structured.open(paths)
    assert structured.open(paths, names="x").shape == (4,)


@pytest.mark.slow
def test_with_query_planning(step, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_ARRAY__QUERY_PLANNING", "True")
    code = """
        from dask_h5dist import mapreduce as mr, structured
        same = np.testing.assert_array_equal
        assert da.array_expr_enabled()
        s = structured.open(sys.argv[1], "fields", chunks=5)
        rho = h5d.read(sys.argv[1], "fields/rho")
        same((s[[5, 1], 1:] + 1).persist().compute().rho, rho[[5, 1], 1:] + 1)
        same(s[s.rho > 4].compute().rho, rho[rho > 4])
        same(s[s.rho[:, 0, 0] > 4].compute().rho, rho[rho[:, 0, 0] > 4])
        same(np.asarray(s)["rho"], rho)
        same(np.add(s[["rho"]], 2**15 - 1, dtype="i4").compute().rho, rho.astype("i4") + 2**15 - 1)
        h5d.store(structured.open(sys.argv[1], "fields", 1, chunks=2), "whole")
        same(h5d.read("whole", "rho"), rho)
        same(mr.reduce(s, np.maximum, 1, memory_limit=200).compute().rho, rho.max(1))
        same(mr.accumulate(lambda b: np.bincount(b.ravel(), minlength=9), np.add, s.rho).compute(),
             np.bincount(rho.ravel()))
        same(np.concatenate([a.compute() for a, in mr.fragments(s.rho, memory_limit=200)]), rho)
        h5d.store(mr.map(lambda b, c: {"sum": b.rho + c}, s, rho, memory_limit=2000), "run")
        same(structured.open("run")["sum"].compute(), 2 * rho)
        same(mr.reduce(s.rho, np.add, memory_limit=48).compute(), rho.sum())
        masked = s[s.rho[:, 0, 0] > 4]
        same(mr.reduce(masked.rho, np.maximum).compute(), rho[rho[:, 0, 0] > 4].max())
        import pytest
        for refused in (
            s.std, masked.max, masked.to_records, masked.compute_chunk_sizes, lambda: masked * 2,
            lambda: (s * 2)[[3, 0]], lambda: s.rho * s,
            lambda: s * s.rho.rechunk(3), lambda: mr.map(np.negative, masked.rho),
        ):
            with pytest.raises(h5d.UnsupportedError, match="query-planning"):
                refused()
    """
    run_python(code, step, cwd=tmp_path)
