"""Files in the layout of tdg and supervillain, built here from a description of it."""

import dataclasses
import datetime as dt
import enum
import os
import pathlib
import pickle
import random
import typing
from collections import OrderedDict

import numpy as np
import pytest

from dask_h5dist import objects
from dask_h5dist._objects import restricted
from dask_h5dist.errors import DamagedError, FormatError, H5DistError, SelectionError, UnsupportedError
from tests.objects.checks import assert_same


class Ensemble(objects.H5able):
    pass


@dataclasses.dataclass
class Lattice:
    sites: int


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    x: int


class Colour(enum.Enum):
    RED = 1


class Pair(typing.NamedTuple):
    a: int
    b: int


def opaque(value):
    return np.void(pickle.dumps(value))


def tag(node, strategy, **metadata):
    node.attrs["H5Data_strategy"], node.attrs["H5Data_metadata"] = strategy, opaque(metadata)
    return node


def put(group, name, strategy, data, **metadata):
    growth = {"maxshape": (None, *data.shape[1:])} if strategy in ("observable", "extendable") else {}
    return tag(group.create_dataset(name, data=data, **growth), strategy, **metadata)


def instance(group, name, qualified):
    node = tag(group.create_group(name), "h5able")
    module, _, cls = qualified.rpartition(".")
    node.attrs["H5able_class"] = np.void(f"c{module}\n{cls}\n.".encode())
    return node


@pytest.fixture
def ensemble(group):
    put(group, "beta", "float", 0.5)
    put(group, "cold", "integer", True)
    put(group, "couplings", "numpy", np.ones(2), version="1.23.5")
    put(group, "index", "extendable", np.arange(3), version="1.23.5")
    put(group.create_group("_"), "seed", "integer", 7)
    group["start"] = opaque(("hot", None, np.float32(2), 10**30))
    put(instance(group, "Action", "supervillain.lattice.Lattice2D"), "sites", "integer", 8)
    steps = tag(group.create_group("steps"), "list")
    steps.attrs["len"] = 11
    for step in range(11):
        put(steps, str(step), "complex", step * 1j)
    batch = tag(tag(group.create_group("fields"), "dict").create_group("phi"), "batch")
    put(batch, "data", "extendable", np.eye(3), version="2.0.0")
    objects.register(Lattice, aliases=["supervillain.lattice.Lattice2D"])
    return group


def test_tree_opens_without_pickle(ensemble):
    expected = {
        "Action": Lattice(8),
        "beta": 0.5,
        "cold": True,
        "couplings": np.ones(2),
        "fields": {"phi": np.eye(3)},
        "index": np.arange(3),
        "start": ("hot", None, np.float32(2), 10**30),
        "steps": [step * 1j for step in range(11)],
        "_seed": 7,
    }
    assert objects.is_object(ensemble)
    assert_same(objects.load(ensemble), expected)
    assert_same(vars(Ensemble.from_h5(ensemble)), expected)
    assert "Action: object supervillain.lattice.Lattice2D" in objects.describe(ensemble)


def test_rows_and_extend(ensemble):
    objects.extend(ensemble, {"index": [3], "fields": {"phi": np.ones((1, 3))}})
    loaded = objects.load(ensemble, fields=["couplings", "fields", "index"], rows=[-1, 0])
    phi = np.array([[1.0, 1, 1], [1, 0, 0]])
    assert_same(loaded, {"couplings": np.ones(2), "fields": {"phi": phi}, "index": np.array([3, 0])})
    put(ensemble, "late", "extendable", np.arange(2))
    with pytest.raises(SelectionError, match="differ in length"):
        objects.load(ensemble, rows=[-1])


def test_unregistered_class_needs_permission(group):
    put(instance(group, "Action", f"{__name__}.Lattice"), "sites", "integer", 8)
    group["lattice"] = opaque(Lattice(4))
    for field in ("Action", "lattice"):
        with pytest.raises(UnsupportedError, match=rf"'/run/{field}'.*Lattice.*allow_pickle"):
            objects.load(group, fields=[field])
    assert objects.load(group, allow_pickle=True) == {"Action": Lattice(8), "lattice": Lattice(4)}


class Tripwire:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("place", ["value", "metadata", "class"])
def test_no_pickle_runs_code(group, tmp_path, place):
    payload, node = opaque(Tripwire(tmp_path / "ran")), instance(group, "x", f"{__name__}.Ensemble")
    if place == "value":
        node["y"] = payload
    else:
        node.attrs["H5Data_metadata" if place == "metadata" else "H5able_class"] = payload
    with pytest.raises(H5DistError, match="/run/x"):
        objects.load(group)
    objects.describe(group)
    assert not (tmp_path / "ran").exists()


def test_unknown_tag_and_future_version(group):
    put(group, "a", "mystery", opaque(1))
    put(group, "b", "numpy", [1], version="99.0")
    with pytest.raises(FormatError, match="'mystery'"):
        objects.load(group, fields=["a"])
    with pytest.raises(FormatError, match=r"numpy 99\.0"):
        objects.load(group, fields=["b"])
    with pytest.warns(objects.VersionWarning):
        assert objects.load(group, strict=False, fields=["b"])["b"] == [1]


PLAIN = [
    [None, True, 3, -(10**30), 0.5, 1j, "é\n", b"", b"\xff", bytearray(b"a"), range(3), slice(1, 2)],
    {(1, 2): {3}, frozenset("a"): OrderedDict(b=[()]), "types": [float, np.int8]},
    [dt.datetime(2024, 5, 1, tzinfo=dt.UTC), dt.date.max, dt.time(1), dt.timedelta(1), pathlib.Path("a/b")],
    [np.float32(1), np.str_("é"), np.str_(""), np.datetime64("2024-01-01"), np.dtype(">i2")],
    [
        np.array(["é", "bc"]),
        np.eye(2, 3).T,
        np.array([None, 1]),
        np.ones(1, [("a", "i2", (2,)), ("b", "m8[s]")]),
    ],
    [Lattice(8), Slotted(1), Colour.RED, Pair(1, 2), Lattice],
]


@pytest.fixture
def registered():
    for cls in (Lattice, Slotted, Colour, Pair):
        objects.register(cls)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("protocol", range(6))
def test_restricted_decoder_agrees_with_pickle(protocol):
    assert_same(restricted.loads(pickle.dumps(PLAIN, protocol), "test"), PLAIN)


@pytest.mark.usefixtures("registered")
@pytest.mark.filterwarnings("error")
def test_damaged_pickles_only_ever_raise_our_error():
    rng, refused = random.Random(0), 0
    sound = [pickle.dumps(value, protocol) for value in PLAIN for protocol in (0, 2, 4, 5)]
    for _ in range(6000):
        data = bytearray(rng.choice(sound))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice((0, 1, 1, 1, 4))] = rng.randbytes(rng.choice((0, 1, 1, 1, 4)))
        try:
            repr(restricted.loads(bytes(data), "test"))
        except H5DistError:
            refused += 1
    assert 3000 < refused < 6000


def test_every_truncation_is_damage():
    data = pickle.dumps(PLAIN[0])
    for length in range(len(data)):
        with pytest.raises(DamagedError):
            restricted.loads(data[:length], "test")


def test_pickles_past_the_limits_are_refused():
    cyclic, wide = [], ()
    cyclic.append(cyclic)
    for _ in range(50):
        wide = (wide, wide)
    deep = b")" + b"\x85" * 100_000 + b"."
    for data, reason in ((pickle.dumps(cyclic), "itself"), (pickle.dumps(wide), "expands"), (deep, "levels")):
        with pytest.raises(UnsupportedError, match=reason):
            restricted.loads(data, "test")
    with pytest.raises(DamagedError):
        restricted.loads(b"cbuiltins\nbytearray\n(I1000000000000\ntR.", "test")
