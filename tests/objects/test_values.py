import datetime as dt
import decimal
import fractions
import io
import json
import pathlib
import uuid
import zoneinfo
from collections import OrderedDict, defaultdict

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from dask_h5dist import objects
from dask_h5dist._objects import containers
from dask_h5dist.errors import DamagedError, FormatError, UnsupportedError
from tests.objects.checks import assert_same, round_trip

RECORD = np.dtype(
    [("when", "M8[s]"), ("label", "U3"), ("xy", ">f4", (2,)), ("in", [("ok", "?")])], align=True
)

VALUES = {
    "scalars": [None, True, False, 0, -(2**63), 2**63, -(10**5000), -0.0, float("nan"), float("inf"), 1 - 2j],
    "text": ["", "é😀", "a\0b", "\ud83d\ude00", "x" * 70_000, b"", b"\0\xff\0", bytearray(b"a")],
    "empty": [[], (), set(), frozenset(), {}, OrderedDict(), [[]], [(), ()]],
    "keys": {
        1: 0,
        "1": 1,
        (1, 2): 2,
        "a/b": 3,
        "": 4,
        ".": 5,
        ".keys": 6,
        ".0": 7,
        None: 8,
        "_": 9,
        "_x": 10,
    },
    "odd keys": {b"k": 0, 2.5: 1, "k" * 70_000: 2, "\0": 3, frozenset({1}): 4, 10**5000: 5, dt.date.min: 6},
    "order": OrderedDict(z=1, a=2, m={"y": 0, "b": 1}),
    "uniform": [
        [1, 2],
        (0.5, -0.0),
        [True],
        {1j},
        ["a", ""],
        ["a\0"],
        [2**63, 1],
        [(1, 2), (3, 4)],
        [[1.0], [2.0]],
    ],
    "nearly uniform": [[1, True], [1, 1.0], [(1, 2), [3, 4]], [(1, 2), (3,)], [(1, 2.0)], [("a",), ("b",)]],
    "numpy lists": [[np.float32(1), np.float32(2)], [np.longlong(1)], [(np.int8(1), np.int8(2))]],
    "many plain": [None, float("-inf"), 2**70, "\ud83d\ude00\0", b"\0", {(1,): {2}}, -0.0, 1j, frozenset()]
    * 40,
    "large dict": {(key if key % 2 else str(key)): [key, None] for key in range(300, 0, -1)},
    "paths": [pathlib.Path("a/b"), pathlib.PurePosixPath("/"), pathlib.PureWindowsPath("C:/x y")],
    "times": [
        dt.datetime(2024, 10, 27, 2, 30, 0, 1, fold=1),
        dt.datetime(2024, 1, 1, tzinfo=dt.UTC),
        dt.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"), fold=1),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=-3), "here")),
        dt.date.max,
        dt.timedelta.min,
    ],
    "library": [range(1, 10**30, 3), decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5)],
    "numpy scalars": [
        *(cls(1) for cls in (np.bool_, np.uint64, np.longlong, np.float16, np.longdouble, np.complex64)),
        np.str_("é\0"),
        np.str_(""),
        np.bytes_(b"a\0"),
        np.datetime64("NaT", "ns"),
        np.timedelta64(3, "2D"),
        np.void(b"ab"),
        np.ones(1, RECORD)[0],
        np.dtype(">i2"),
        RECORD,
    ],
    "arrays": [
        np.array(1.5),
        np.array("é"),
        np.zeros((0, 3), "U2"),
        np.arange(6000, dtype=">i4").reshape(20, 300).T,
        np.array([["é😀", "a\0b"]], ">U4"),
        np.array([b"a\0b", b""]),
        np.array(["2024-01-01", "NaT"], "M8[D]"),
        np.ones(2, RECORD),
        np.ones(2, [("r", "f4"), ("i", "f4")]),
        np.array([[None, [1]], [2, "x"]], object),
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.ma.array([1, 2], np.int8, mask=[True, False]),
        np.ma.array([1.0], fill_value=7, hard_mask=True),
    ],
}


@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_exactly(name, path):
    assert_same(round_trip(VALUES[name], path), VALUES[name])


@pytest.mark.parametrize("value", [None, 3, "text", np.arange(3), {}, []], ids=repr)
def test_any_value_can_be_the_whole_object(value, group):
    objects.dump(value, group)
    assert_same(objects.load(group), value)


TEXT = st.text(st.characters(exclude_categories=()), max_size=5)
ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    TEXT,
    st.binary(max_size=5),
    st.datetimes(),
    st.timedeltas(),
    st.integers(0, 255).map(np.uint8),
)
KEYS = st.one_of(ATOMS, st.tuples(ATOMS, ATOMS), st.frozensets(ATOMS, max_size=2))
ARRAYS = npst.arrays(
    st.one_of(npst.scalar_dtypes(), npst.unicode_string_dtypes(), npst.byte_string_dtypes()),
    npst.array_shapes(min_dims=0, min_side=0, max_side=2),
)
NESTED = st.recursive(
    st.one_of(KEYS, ARRAYS, st.sets(KEYS, max_size=3)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(KEYS, inner, max_size=4),
    ),
    max_leaves=10,
)
PLAIN = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), TEXT, st.binary()),
    lambda inner: st.one_of(st.lists(inner), st.tuples(inner, inner), st.dictionaries(TEXT, inner)),
    max_leaves=6,
)


@settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.one_of(NESTED, PLAIN.map(lambda value: [value] * 300)))
def test_nested_values_come_back_exactly(value):
    with h5py.File(io.BytesIO(), "w") as file:
        objects.dump(value, file)
        assert_same(objects.load(file), value)


def test_long_lists_and_large_metadata_take_few_nodes(path):
    value = {"integers": list(range(100_000)), "metadata": {f"key {n}": ["x" * 90, n] for n in range(10_000)}}
    assert round_trip(value, path) == value
    with h5py.File(path) as file:
        assert set(file) == {".keys", "integers", "metadata"}
        np.testing.assert_array_equal(file["integers"], np.arange(100_000))
        assert json.loads(file["metadata"][()])["dict"][1] == ["key 1", ["x" * 90, 1]]


def test_plain_h5py_reads_values_and_versions(path):
    objects.dump({"beta": 0.5, "name": "é", "field": np.eye(2), "tags": np.array(["é"])}, path)
    with h5py.File(path) as file:
        assert (file["beta"][()], file["name"].asstr()[()], file["tags"].asstr()[0]) == (0.5, "é", "é")
        assert file["field"].attrs["h5dist_strategy"] == "numpy"
        assert json.loads(file["field"].attrs["h5dist_versions"]) == {
            "numpy": np.__version__,
            "h5dist_format": 1,
        }


class Metres(float):
    pass


@pytest.mark.parametrize(
    "value",
    [object(), print, Metres(1), defaultdict(list), np.zeros(1, [("a", object)])],
    ids=lambda v: type(v).__name__,
)
def test_unsupported_value_is_named_by_its_place(value, path):
    with pytest.raises(UnsupportedError, match=r"obj\['runs'\]\[1\]\[\(0, 1\)\]"):
        objects.dump({"runs": [0, {(0, 1): value}]}, path)


def test_cycle_is_refused_but_a_shared_value_is_not(path):
    shared = [None]
    assert round_trip([shared, shared], path) == [[None], [None]]
    shared.append({"back": shared})
    with pytest.raises(UnsupportedError, match=r"obj\[1\]\['back'\]: it contains itself"):
        objects.dump(shared, path)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"k": inner}], ids=["list", "dict"])
def test_nesting_limit(wrap, path):
    value = None
    for _ in range(63):
        value = wrap(value)
    assert round_trip(value, path) == value
    for _ in range(5000):
        value = wrap(value)
    with pytest.raises(UnsupportedError, match="more than 64 levels"):
        objects.dump(value, path)


def test_lost_member_is_damage(group):
    objects.dump({"a": 1, "b": [None, 2]}, group)
    del group["b/1"]
    with pytest.raises(DamagedError, match=r"'/run/b'.*lost its member '1'"):
        objects.load(group)
    del group["b"]
    with pytest.raises(DamagedError, match="lost its member 'b'"):
        objects.load(group)


def test_flipped_byte_in_an_array_is_damage(path):
    objects.dump({"field": np.arange(2000.0)}, path)
    with h5py.File(path) as file:
        offset = file["field"].id.get_chunk_info(0).byte_offset
    data = bytearray(path.read_bytes())
    data[offset + 100] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedError, match="'/field'"):
        objects.load(path)


def test_links_are_not_followed(group):
    objects.dump({"a": 1, "b": {"c": 2}}, group)
    del group["a"], group["b/c"]
    group["a"] = h5py.ExternalLink("other.h5", "/a")
    group["b/c"] = group["b"]
    with pytest.raises(FormatError, match="external link"):
        objects.load(group, fields=["a"])
    with pytest.raises(FormatError, match="contains itself"):
        objects.load(group, fields=["b"])


@pytest.mark.parametrize(
    "item",
    [
        dt.datetime(2024, 1, 1, 0, 0, 0, 1),
        dt.datetime(2024, 1, 1, tzinfo=dt.UTC),
        [dt.date.max, dt.timedelta.min, *VALUES["paths"], *VALUES["library"]],
        {"loss": np.float32("nan"), "step": np.longlong(3), "ok": np.True_, "z": np.complex64(1j)},
        np.arange(6, dtype=">i2").reshape(2, 3),
    ],
    ids=["naive times", "UTC", "text forms", "NumPy numbers", "arrays"],
)
def test_long_lists_of_other_types_are_packed(item, group):
    objects.dump([item] * 300, group)
    assert isinstance(group["value"], h5py.Dataset)
    assert_same(objects.load(group), [item] * 300)


@pytest.mark.parametrize("odd", [*VALUES["times"][:4:2], np.ones(2, "f4"), np.ones(1)], ids=repr)
def test_packing_never_changes_an_odd_item(odd, path, monkeypatch):
    monkeypatch.setattr(containers, "JSON_ABOVE", 1)
    value = [np.ones(2) if isinstance(odd, np.ndarray) else dt.datetime.min, odd]
    assert_same(round_trip(value, path), value)


def test_packed_arrays_load_lazily(path):
    loaded = round_trip([np.full(2, n) for n in range(257)], path, lazy=True)
    assert loaded[7].compute().tolist() == [7, 7]


def test_advice_fits_the_unsupported_value(path):
    with pytest.raises(UnsupportedError, match=r"defaultdict\. Convert it"):
        objects.dump(defaultdict(list), path)


def test_a_scalar_in_another_file_is_refused(group):
    objects.dump({"a": 1}, group)
    attrs, layout = dict(group["a"].attrs), h5py.VirtualLayout((), "i8")
    del group["a"]
    group.create_virtual_dataset("a", layout).attrs.update(attrs)
    with pytest.raises(FormatError, match="other files"):
        objects.load(group)
