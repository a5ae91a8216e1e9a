import dask.array as da
import h5py
import numpy as np
import pytest

from dask_h5dist import objects
from dask_h5dist._objects import datasets
from dask_h5dist.errors import (
    ArgumentError,
    DamagedError,
    H5DistError,
    SelectionError,
    UnknownNameError,
    UnsupportedError,
)
from tests.objects.checks import assert_same, snapshot

STEP, FIELD = np.arange(6), np.arange(12, dtype="f4").reshape(6, 2)


@pytest.fixture(params=[("step", "field"), ()], ids=["declared", "ordinary arrays"])
def run(request, group):
    objects.dump({"beta": 0.5, "step": STEP[:4], "field": FIELD[:4]}, group, observables=request.param)
    return group


def test_extend(run):
    objects.extend(run, {"step": [4], "field": FIELD[4:5].astype(">f4")})
    objects.extend(run, {"step": [], "field": FIELD[:0]})
    objects.extend(run, {"field": [[10.0, 11.0]], "step": da.from_array(STEP[5:])})
    assert_same(objects.load(run), {"beta": 0.5, "step": STEP, "field": FIELD})
    assert sorted(run) == [".keys", "beta", "field", "step"]
    np.testing.assert_array_equal(run["field"], FIELD)


BAD_ROWS = {
    "float into int": {"step": [1.7, 2.0]},
    "whole floats into int": {"step": np.ones(2)},
    "narrower int": {"step": np.ones(2, "i4")},
    "bool into int": {"step": [True, False]},
    "wider float": {"field": np.ones((2, 2))},
    "list that would round": {"field": [[0.1, 0.2]] * 2},
    "broadcast": {"field": np.ones((2, 1), "f4")},
    "no row axis": {"field": np.ones(2, "f4")},
    "scalar": {"step": 4},
    "ragged": {"field": [[1.0, 2.0], [3.0]]},
    "masked": {"step": np.ma.array([1, 2], mask=[True, False])},
    "masked row in a list": {"field": [np.ma.array([1, 2], "f4", mask=[True, False])] * 2},
    "wider arrays in a list": {"field": [np.ones(2)] * 2},
    "bool among ints": {"step": [True, 2]},
    "int that a float rounds": {"late": [2**53 + 1, *[0.5] * 5]},
    "mixed units": {"late": [np.timedelta64(1, "s"), np.timedelta64(1, "ms")] * 3},
    "unequal counts": {"step": [4]},
    "late column": {"late": [1, 2]},
    "not an array": {"beta": [1.0, 2.0]},
    "objects": {"late": [None] * 6},
    "missing member": {"inner": {"x": [1, 2]}},
}


@pytest.mark.parametrize("case", BAD_ROWS)
def test_bad_rows_change_nothing(run, case):
    before = snapshot(run)
    with pytest.raises(H5DistError, match=next(iter(BAD_ROWS[case]))):
        objects.extend(run, {"step": STEP[4:], "field": FIELD[4:]} | BAD_ROWS[case])
    assert snapshot(run) == before


def test_failure_while_appending_changes_nothing(run):
    def fail(block):
        raise ZeroDivisionError

    before = snapshot(run)
    failing = da.concatenate([FIELD[4:5], da.from_array(FIELD[5:]).map_blocks(fail, meta=FIELD[:0])])
    with pytest.raises(ZeroDivisionError):
        objects.extend(run, {"late": STEP, "step": STEP[4:], "field": failing})
    assert snapshot(run) == before


def test_every_observable_must_grow(group):
    objects.extend(group, {"a": [1], "_b": [2]})
    with pytest.raises(ArgumentError, match="different lengths"):
        objects.extend(group, {"a": [3]})
    assert_same(objects.load(group), {"a": np.array([1]), "_b": np.array([2])})


def test_late_column_covers_earlier_rows(run):
    objects.extend(run, {"step": STEP[4:], "field": FIELD[4:], "a/b": -STEP})
    objects.extend(run, {"later": STEP * 2})
    assert_same(
        objects.load(run, fields=["a/b", "later"], rows=5), {"a/b": np.array([-5]), "later": np.array([10])}
    )


def test_interrupted_append_is_invisible_and_repaired(group, tmp_path, monkeypatch):
    objects.dump({"step": STEP[:4], "field": FIELD[:4]}, group, observables=["step", "field"])
    crashed, append = tmp_path / "crashed.h5", datasets.append_stored

    def copy_file_midway(column, rows):
        append(column, rows * 0)
        group.file.flush()
        crashed.write_bytes((tmp_path / "open.h5").read_bytes())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(datasets, "append_stored", copy_file_midway)
        objects.extend(group, {"step": STEP[4:], "field": FIELD[4:]})
    with h5py.File(crashed, "r+") as file:
        assert (len(file["run/step"]), len(file["run/field"])) == (6, 4)
        assert_same(objects.load(file["run"]), {"step": STEP[:4], "field": FIELD[:4]})
        objects.extend(file["run"], {"step": STEP[4:], "field": FIELD[4:]})
        assert_same(objects.load(file["run"]), {"step": STEP, "field": FIELD})


def test_nested_columns_of_an_instance(path):
    class Ensemble(objects.H5able):
        h5_observables = ("index",)

    ensemble = Ensemble()
    vars(ensemble).update(index=STEP[:0], couplings=np.ones(3), fields={})
    ensemble.to_h5(path)
    objects.extend(path, {"index": STEP, "fields": {"phi": FIELD}})
    expected = {"index": STEP[-1:], "couplings": np.ones(3), "fields": {"phi": FIELD[-1:]}}
    assert_same(vars(Ensemble.from_h5(path, rows=[-1])), expected)
    with pytest.raises(ArgumentError, match="Leave rows= out"):
        Ensemble.from_h5(path, fields=["couplings"], rows=[0])


@pytest.mark.parametrize(
    "column",
    [
        np.array(["é😀", "a"]),
        np.array([1, 2], "M8[s]"),
        np.ones(2, [("r", "f4"), ("i", "f4")]),
        np.ones((2, 0)),
    ],
    ids=["text", "times", "records", "empty rows"],
)
def test_columns_of_other_dtypes(group, column):
    objects.dump({"c": column}, group)
    for _ in range(2):
        objects.extend(group, {"c": column})
    assert_same(objects.load(group, rows=[5, 0])["c"], column[::-1])


def test_text_is_never_cut(group):
    objects.extend(group, {"c": ["abc"]})
    objects.extend(group, {"c": np.array(["d"])})
    with pytest.raises(UnsupportedError):
        objects.extend(group, {"c": ["efgh"]})
    assert objects.load(group)["c"].tolist() == ["abc", "d"]


@pytest.mark.parametrize(
    "rows", [slice(1, None, 2), slice(None, None, -1), [3, 0, 3, -3], [], STEP[:4] > 1], ids=str
)
def test_rows(run, rows):
    assert_same(objects.load(run, rows=rows), {"beta": 0.5, "step": STEP[:4][rows], "field": FIELD[:4][rows]})


def test_rows_leave_other_chunks_unread(path):
    data = np.arange(100_000.0)
    objects.dump({"x": data}, path, observables=["x"])
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(3).byte_offset
    with open(path, "r+b") as raw:
        raw.seek(offset)
        raw.write(b"damage")
    assert objects.load(path, rows=[-1, 5, 2])["x"].tolist() == [99_999, 5, 2]
    with pytest.raises(DamagedError):
        objects.load(path)


def test_rows_that_were_never_written_are_damage(group):
    objects.extend(group, {"x": STEP})
    group["x"].resize(100_000, axis=0)
    with pytest.raises(DamagedError, match="never written"):
        objects.load(group)


def test_bad_selections(path):
    objects.dump({"a": STEP, "b": STEP[:2]}, path)
    with pytest.raises(SelectionError, match="differ in length"):
        objects.load(path, rows=[0])
    with pytest.raises(SelectionError, match="out of range"):
        objects.load(path, fields=["a"], rows=[6])


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ({"a": STEP}, UnknownNameError),
        ({"a": STEP, "b": [1]}, UnsupportedError),
        ({"a": STEP, "b": STEP[1:]}, UnsupportedError),
    ],
)
def test_bad_declarations(path, value, error):
    with pytest.raises(error, match="'b'"):
        objects.dump(value, path, observables=["a", "b"])


def test_lists_of_arrays_and_of_mixed_numbers(group):
    objects.extend(group, {"field": list(FIELD[:3]), "e": [0, np.float64(0.5), float("inf")], "s": ["a"] * 3})
    assert_same(
        objects.load(group, fields=["field", "e"]), {"e": np.array([0, 0.5, np.inf]), "field": FIELD[:3]}
    )
    with pytest.raises(UnsupportedError, match="wide enough"):
        objects.extend(group, {"field": FIELD[3:4], "e": [1.0], "s": ["abc"]})


def test_columns_that_grew_together_stay_together(group):
    objects.dump({"step": STEP[:0], "state": {"fields": {}}, "slow": {}}, group)
    objects.extend(group["slow"], {"step": STEP[:2]})
    objects.extend(group, {"step": STEP[:2], "state": {"fields": {"phi": FIELD[:2]}}})
    with pytest.raises(ArgumentError, match=r"different lengths.*phi"):
        objects.extend(group, {"step": STEP[2:]})
    with pytest.raises(ArgumentError, match="group above"):
        objects.extend(group["state/fields"], {"phi": FIELD[2:]})
    objects.extend(group, {"step": STEP[2:], "state": {"fields": {"phi": FIELD[2:]}}})
    expected = {"step": STEP, "state": {"fields": {"phi": FIELD}}, "slow": {"step": STEP[:2]}}
    assert_same(objects.load(group), expected)


def test_siblings_that_grew_together_stay_free(group):
    objects.dump({"a": {}, "ab": {}}, group)
    objects.extend(group, {"a": {"x": [1]}, "ab": {"x": [1]}})
    objects.extend(group["ab"], {"x": [2]})
    assert objects.load(group, rows=-1) == {"a": {"x": [1]}, "ab": {"x": [2]}}


def test_one_observable_may_be_declared_by_its_bare_name(path):
    class Run(objects.H5able):
        h5_observables = "step"

    run = Run()
    run.step, run.s = STEP, STEP
    run.to_h5(path)
    assert_same(vars(Run.from_h5(path, rows=1)), {"step": STEP[1:2], "s": STEP})


@pytest.mark.parametrize("other", [np.ma.array(STEP), STEP.astype(object)], ids=["masked", "objects"])
def test_rows_never_leave_an_array_member_whole(path, other):
    objects.dump({"step": STEP, "other": other}, path)
    with pytest.raises(SelectionError, match=r"'/other'.*fields="):
        objects.load(path, rows=[0])


def test_a_packed_dict_tells_how_to_get_columns(path):
    objects.dump(dict.fromkeys(range(300)), path)
    with pytest.raises(ArgumentError, match="empty array"):
        objects.extend(path, {"step": [0]})
    objects.dump({**dict.fromkeys(range(257)), "step": STEP[:0]}, path)
    objects.extend(path, {"step": [0]})


def test_a_row_may_be_any_sequence(group):
    objects.extend(group, {"pairs": [range(2), (2, 3)]})
    assert objects.load(group)["pairs"].tolist() == [[0, 1], [2, 3]]
