import dataclasses
import enum
import json
import sys
import typing
import warnings

import h5py
import numpy as np
import pytest

from dask_h5dist import objects
from dask_h5dist._objects import classes
from dask_h5dist.errors import ArgumentError, ExistsError, FormatError, UnknownNameError, UnsupportedError
from tests.objects.checks import assert_same, round_trip


class Run(objects.H5able):
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Recorder:
    """Notes when pickle rebuilds it."""

    rebuilt: typing.ClassVar = []

    def __reduce__(self):
        return _rebuild, ()


def _rebuild():
    Recorder.rebuilt.append(True)
    return Recorder()


def test_h5able_layout_and_nesting(group):
    Run(z=1, _seed=2, __deep=3, _=4, inner=Run(a=(1,))).to_h5(group)
    assert [group[name][()] for name in ("z", "_/seed", "_/_deep")] == [1, 2, 3]
    for run in (Run.from_h5(group), objects.load(group)):
        assert type(run) is type(run.inner) is Run
        assert list(vars(run)) == ["z", "_seed", "__deep", "_", "inner"]
        assert (run._, run.inner.a) == (4, (1,))


def test_loading_calls_no_constructor_or_setter(path):
    calls = []

    class Guarded(objects.H5able):
        def __init__(self):
            self.x = 1

        def __setattr__(self, name, value):
            calls.append(name)
            super().__setattr__(name, value)

    assert round_trip(Guarded(), path).x == 1
    assert calls == ["x"]


def test_registered_classes_of_every_kind(path):
    @objects.register
    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: int
        _hidden: tuple = ()

    @dataclasses.dataclass(slots=True)
    class Slotted(objects.H5able):
        x: int

    @objects.register
    @dataclasses.dataclass
    class Box(typing.Generic[typing.AnyStr]):
        item: typing.AnyStr

    pair = objects.register(typing.NamedTuple("Pair", [("a", int), ("b", str)]))
    flag = objects.register(enum.IntFlag("Flag", "A B"))
    value = [{Point(1, (2,)): 0}, Slotted(3), Box[str]("x"), pair(1, "b"), flag.A, flag.A | flag.B]
    loaded = round_trip(value, path)
    assert loaded == value
    assert_same(loaded, value)


def test_unregistered_class_is_never_imported(path, tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("class Run: pass")
    monkeypatch.syspath_prepend(tmp_path)
    objects.dump({"run": Run(a=1)}, path)
    with h5py.File(path, "r+") as file:
        file["run"].attrs["h5dist_class"] = "never_imported.Run"
    with pytest.raises(UnsupportedError, match=r"'/run'.*never_imported\.Run.*register"):
        objects.load(path, allow_pickle=True)
    assert "never_imported" not in sys.modules
    objects.register(Run, aliases=["never_imported.Run"])
    assert objects.load(path)["run"].a == 1


def test_pickle_is_opt_in_on_both_sides(path, monkeypatch):
    monkeypatch.setattr(Recorder, "rebuilt", [])
    with pytest.raises(UnsupportedError, match=r"obj\['x'\].*allow_pickle"):
        objects.dump({"x": Recorder()}, path)
    objects.dump({"x": Recorder()}, path, allow_pickle=True)
    with pytest.raises(UnsupportedError, match=r"'/x'.*allow_pickle"):
        objects.load(path)
    assert Recorder.rebuilt == []
    assert type(objects.load(path, allow_pickle=True)["x"]) is Recorder
    assert Recorder.rebuilt == [True]


def test_registered_class_needs_no_pickle(path, monkeypatch):
    monkeypatch.setattr(Recorder, "rebuilt", [])
    objects.register(Recorder, name="recorder")
    assert type(round_trip(Recorder(), path)) is Recorder
    assert Recorder.rebuilt == []
    with pytest.raises(ArgumentError, match="belongs to"):
        objects.register(Run, name="recorder")


def test_class_with_hidden_contents_is_refused(path):
    class Bag(dict, objects.H5able):
        pass

    with pytest.raises(ArgumentError, match="besides their attributes"):
        objects.register(Bag)
    with pytest.raises(UnsupportedError):
        objects.dump(Bag(a=1), path)


def test_from_h5_checks_the_class(path):
    class Special(Run):
        pass

    class Unrelated(objects.H5able):
        pass

    Special(a=1).to_h5(path)
    assert type(Run.from_h5(path)) is Special
    with pytest.raises(ArgumentError, match="not a Unrelated"):
        Unrelated.from_h5(path)
    objects.dump({"a": 1}, path)
    with pytest.raises(ArgumentError, match="holds a dict"):
        Run.from_h5(path)


def test_overrides_run_once_wherever_the_instance_is(group):
    calls = []

    class Custom(Run):
        def to_h5(self, group):
            calls.append("to")
            super().to_h5(group)
            group["extra"] = 7

        @classmethod
        def from_h5(cls, group, strict=True):
            calls.append("from")
            run = super().from_h5(group, strict)
            run.extra = group["extra"][()]
            return run

    first, second, third = (group.create_group(name) for name in "abc")
    Custom(a=1).to_h5(first)
    objects.dump([Custom(a=1)], second)
    objects.dump(Custom(a=1, b=2), third)
    for run in (Custom.from_h5(first), objects.load(second)[0], objects.load(third, fields=["a"])):
        assert vars(run) == {"a": 1, "extra": 7}
    assert calls == ["to"] * 3 + ["from"] * 3


def test_cycle_through_instances(path):
    run = Run()
    run.child = Run(_parent=run)
    with pytest.raises(UnsupportedError, match=r"obj\.child\._parent: it contains itself"):
        run.to_h5(path)


def test_fields_read_nothing_else(path):
    Run(a=1, _b={"c": 2}, code=print).to_h5(path, allow_pickle=True)
    assert vars(Run.from_h5(path, fields=["_b", "a"])) == {"a": 1, "_b": {"c": 2}}
    with pytest.raises(UnknownNameError, match="no field 'c'"):
        Run.from_h5(path, fields="c")
    assert round_trip(dict.fromkeys(range(300)), path, fields=[7]) == {7: None}
    with pytest.raises(ArgumentError, match="no fields"):
        round_trip([1], path, fields=[0])


def test_class_version(path, monkeypatch):
    monkeypatch.setattr(Run, "h5_version", "1.0")
    Run(a=1).to_h5(path)
    monkeypatch.setattr(Run, "h5_version", "1.4")
    assert Run.from_h5(path).a == 1
    monkeypatch.setattr(Run, "h5_version", 2)
    with pytest.raises(FormatError, match=r"h5_version 1\.0.*strict=False"):
        Run.from_h5(path)
    with pytest.warns(objects.VersionWarning):
        assert Run.from_h5(path, strict=False).a == 1


def test_dataclass_that_gained_a_field(path):
    objects.dump(objects.register(dataclasses.make_dataclass("Config", ["a"]))(1), path)
    newer = dataclasses.make_dataclass("Config", ["a", ("b", list, dataclasses.field(default_factory=list))])
    objects.register(newer)
    assert classes.find(classes.name_of(newer)) is newer
    with pytest.raises(FormatError, match=r"without \['b'\]"):
        objects.load(path)
    with pytest.warns(objects.VersionWarning):
        assert objects.load(path, strict=False) == newer(1, [])


class Slices(objects.Strategy):
    name = "slice"
    version = "1.2"

    def applies(self, value):
        return type(value) is slice

    def write(self, group, name, value):
        objects.write_value(group.create_group(name), "parts", (value.start, value.stop, value.step))

    def read(self, node):
        return slice(*objects.read_value(node["parts"]))

    def metadata(self):
        return {"slices": self.version}


def test_strategy_and_its_versions(path, monkeypatch):
    objects.register_strategy(Slices)
    assert round_trip({"s": slice(1, None)}, path) == {"s": slice(1, None)}
    monkeypatch.setattr(Slices, "version", "1.9.1")
    assert objects.load(path)["s"] == slice(1, None)
    monkeypatch.setattr(Slices, "version", "2.0")
    with pytest.raises(FormatError, match=r"'/s'.*1\.2.*2\.0"):
        objects.load(path)
    with pytest.warns(objects.VersionWarning, match="'/s'"):
        assert objects.load(path, strict=False)["s"] == slice(1, None)
    with pytest.raises(UnsupportedError, match=r"obj\['s'\]\.parts\[0\]"):
        objects.dump({"s": slice(object(), 1)}, path)
    objects.unregister_strategy("slice")
    with pytest.raises(FormatError, match="'slice', which is not registered"):
        objects.load(path, strict=False)


@pytest.mark.parametrize("name", ["int", "", None])
def test_strategy_needs_a_free_name(name, monkeypatch):
    monkeypatch.setattr(Slices, "name", name)
    with pytest.raises(ArgumentError, match="name"):
        objects.register_strategy(Slices)


@pytest.mark.parametrize(
    ("numpy", "layout", "compatible"),
    [
        ("1.21.0", 1, True),
        ("2.0.0rc1", 1, True),
        ("2.99.0", 1, True),
        ("99.0.0", 1, False),
        ("2.0.0", 2, False),
    ],
)
def test_library_versions(group, numpy, layout, compatible):
    objects.dump(np.arange(2), group)
    group["value"].attrs["h5dist_versions"] = json.dumps({"numpy": numpy, "h5dist_format": layout})
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert objects.load(group, strict=compatible).tolist() == [0, 1]
    assert len(caught) == (not compatible)
    if not compatible:
        with pytest.raises(FormatError, match="incompatible version"):
            objects.load(group)


class Outer(objects.H5able):
    """Stores its part through that part's own methods."""

    def to_h5(self, group):
        self.part.to_h5(group.create_group("part"))

    @classmethod
    def from_h5(cls, group, strict=True):
        outer = cls()
        outer.part = Run.from_h5(group["part"])
        return outer


def test_options_reach_the_parts_that_an_override_handles(path, monkeypatch):
    monkeypatch.setattr(Run, "h5_observables", ("energy",))
    outer = Outer()
    outer.part = Run(energy=np.arange(4), code=print)
    with pytest.raises(UnsupportedError, match=r"obj\[0\]\.part\.code"):
        objects.dump([outer], path)
    objects.dump([outer], path, allow_pickle=True)
    (loaded,) = objects.load(path, allow_pickle=True, rows=[-1], lazy=True)
    assert (loaded.part.energy.compute().tolist(), loaded.part.code) == ([3], print)
    outer.part = Run(back=outer)
    with pytest.raises(UnsupportedError, match=r"obj\.part\.back: it contains itself"):
        objects.dump(outer, path)


def test_an_override_may_store_itself_in_a_subgroup(path):
    class Boxed(Run):
        def to_h5(self, group):
            super().to_h5(group.create_group("box"))

        @classmethod
        def from_h5(cls, group, strict=True):
            return super().from_h5(group["box"], strict)

    for number in range(2):  # What the override wrote does not keep the file from being replaced.
        assert vars(round_trip(Boxed(a=number), path)) == {"a": number}


def test_data_beside_an_instance_is_not_replaced(path):
    Run(a=1).to_h5(path)
    with h5py.File(path, "r+") as file:
        file["precious"] = 1
    with pytest.raises(ExistsError, match="overwrite=True"):
        Run(a=2).to_h5(path)


@pytest.mark.parametrize(
    "value", [[0.5, 0.5], [(0.5,), (0.5,)], [0.5, [None] * 300]], ids=["flat", "rows", "JSON"]
)
def test_packing_does_not_bypass_a_strategy(value, path):
    @objects.register_strategy
    class Halves(objects.Strategy):
        name = "half"

        def applies(self, value):
            return type(value) is float

        def write(self, group, name, value):
            group[name] = value

        def read(self, node):
            return "half"

    assert repr(round_trip(value, path)) == repr(value).replace("0.5", "'half'")
