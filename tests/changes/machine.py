"""A seeded state machine over all operations on a store, against a model in NumPy."""

import copy
import os
from dataclasses import dataclass, field

import dask.array as da
import h5py
import numpy as np

import dask_h5dist as h5d
from dask_h5dist._io import storage
from tests.support import assert_same

# Set H5DIST_SEEDS to run more seeds than the quick tests do.
SEEDS = range(int(os.environ.get("H5DIST_SEEDS", 2)))
GROUPS = ["", "", "g", "g/h"]
ROW_SHAPES = {"a": (), "b": (5,), "c": (3, 4)}


@dataclass
class Group:
    variables: dict = field(default_factory=dict)
    ids: np.ndarray | None = None
    marks: list = field(default_factory=list)
    attrs: dict = field(default_factory=dict)


class Machine:
    def __init__(self, path, seed):
        self.path, self.random = path, np.random.default_rng(seed)
        self.groups = {}
        self.overwrite(None, "")
        self.s = h5d.Store(path)
        self.versions, self.tags, self.keep, self.lazy = {}, {}, 1, []

    def pick(self, items):
        items = list(items)
        return items[self.random.integers(len(items))]

    def values(self, shape):
        return self.random.integers(-99, 99, shape)

    def source(self, rows, names):
        return {name: self.values((rows, *ROW_SHAPES[name])) for name in names}

    def some_names(self):
        return [name for name in ROW_SHAPES if self.random.random() < 0.6] or ["b"]

    def store(self, writer, group, variables, **options):
        blocks = {
            n: da.from_array(v, tuple(self.random.integers(2, 6, v.ndim))) for n, v in variables.items()
        }
        options |= {
            "group": group,
            "partition_size": self.pick([None, "blocks", 3]),
            "chunks": self.pick([None, 2]),
        }
        if isinstance(writer, h5d.Transaction):
            writer.store(blocks, **options)
        else:
            h5d.store(blocks, self.path, **options)

    def key(self, shape):
        def index(size):
            start, stop = sorted(self.random.integers(0, size + 1, 2).tolist())
            return self.pick([slice(None), slice(start, stop), slice(None, None, -2), start % size])

        return tuple(map(index, shape))

    def overwrite(self, writer, path):
        rows = int(self.random.integers(1, 7))
        group = Group(self.source(rows, self.some_names()), self.values(rows), ["OK"] * rows, {"made": rows})
        self.store(writer, path, group.variables, ids=group.ids, attrs=group.attrs, mode="w")
        self.groups = {p: g for p, g in self.groups.items() if not p.startswith(path)} | {path: group}

    def append(self, writer, path):
        group, rows = self.groups[path], int(self.random.integers(0, 4))
        new, ids = self.source(rows, group.variables), self.values(rows)
        self.store(writer, path, new, ids=ids, mode="append")
        group.variables = {name: np.concatenate([group.variables[name], new[name]]) for name in new}
        group.ids, group.marks = np.concatenate([group.ids, ids]), group.marks + ["OK"] * rows

    def add(self, writer, path):
        new = self.source(len(self.groups[path].ids), self.some_names())
        self.store(writer, path, new, mode="a")
        self.groups[path].variables |= new

    def delete(self, writer, path):
        if path and self.random.random() < 0.3:
            del writer[path]
            self.groups = {p: group for p, group in self.groups.items() if not p.startswith(path)}
        elif len(variables := self.groups[path].variables) > 1:
            name = self.pick(variables)
            del writer[f"{path}/{name}"], variables[name]

    def region(self, writer, path):
        name, array = self.pick(self.groups[path].variables.items())
        key = self.key(array.shape)
        array[key] = value = self.values(array[key].shape)
        writer[(f"{path}/{name}", *key)] = self.pick([value, da.from_array(value, 2)])

    def mark(self, writer, path):
        marks = self.groups[""].marks
        row, word = int(self.random.integers(len(marks))), self.pick(["OK", "bad", "odd"])
        writer.set_flags(row, word)
        marks[row] = word

    def annotate(self, writer, path):
        attrs = {self.pick("xy"): f"text {self.values(())}"}
        writer.update_attrs(attrs, path)
        self.groups[path].attrs |= attrs

    def change(self, writer):
        path = self.pick(GROUPS)
        changes = [
            self.overwrite,
            self.append,
            self.add,
            self.delete,
            self.mark,
            self.annotate,
            *[self.region] * 3,
        ]
        (self.pick(changes) if path in self.groups else self.overwrite)(writer, path)

    def transaction(self):
        before, fails = copy.deepcopy(self.groups), self.random.random() < 0.3
        try:
            with self.s.transaction() as t:
                for _ in range(3):
                    self.change(t)
                    name, values = self.pick(self.groups[""].variables.items())
                    assert_same(t[name].compute(), values)
                if fails:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            self.groups = before

    def tag(self):
        if (name := self.pick("pq")) in self.tags:
            self.s.untag(name)
            del self.tags[name]
        else:
            self.tags[name] = self.pick(self.s.history()).version
            self.s.tag(name, self.tags[name])

    def restore(self):
        version = self.pick(self.s.history()).version
        self.s.restore(version)
        self.groups = copy.deepcopy(self.versions[version])

    def vacuum(self):
        self.keep = int(self.random.integers(1, 4))
        self.s.keep(self.keep)
        self.s.vacuum()
        kept = [entry.version for entry in self.s.history()]
        assert set(kept[self.keep :]) <= set(self.tags.values())
        needed = {self.s.master}
        for version in kept:
            status = h5d.Store(self.path, version).status()
            assert not status.damaged and not status.pending
        if len(kept) == 1:
            needed |= {p.path for path in self.groups for p in h5d.Store(self.path, group=path).partitions}
            assert {path for path in self.files() if path.suffix != ".master"} == needed

    def mend(self):
        """Lose the master, or check a merged file."""
        if self.random.random() < 0.5:
            self.check(h5d.merge(self.path, self.path.with_name("merged.h5"), overwrite=True), self.groups)
        elif len(self.s.history()) > 1:
            storage.delete(self.s.master)
            h5d.repair(self.path)

    def check(self, path, groups, version=None):
        for group_path, group in groups.items():
            s = h5d.Store(path, version, group=group_path)
            assert (set(s.variables), s.attrs, s.flags().tolist()) == (
                set(group.variables),
                group.attrs,
                group.marks,
            )
            assert_same(s.ids, group.ids)
            for name, values in group.variables.items():
                assert_same(h5d.read(path, f"{group_path}/{name}", version=version), values)
        if version is None:
            with h5py.File(self.on_disk(s.master)) as file:
                for group_path, group in groups.items():
                    for name, values in group.variables.items():
                        assert_same(file[f"{group_path}/{name}"][()], values)

    def files(self):
        return [self.path / name for name in storage.list_folder(self.path)]

    def on_disk(self, master):
        return master

    def check_names(self):
        usual = {p.path for path in self.groups for p in h5d.Store(self.path, group=path).partitions}
        assert set(self.path.glob("[!.]*.h5")) == usual | {self.s.master}

    def step(self):
        self.versions[self.s.version] = copy.deepcopy(self.groups)
        name, values = self.pick(self.groups[""].variables.items())
        self.lazy = [*self.lazy[-2:], (self.s.version, self.s[name], values.copy())]
        change = [lambda: self.change(self.s)] * 8
        self.pick(
            [*change, self.transaction, self.transaction, self.tag, self.restore, self.vacuum, self.mend]
        )()
        self.check(self.path, self.groups)
        kept = [entry.version for entry in self.s.history()]
        assert kept[0] == self.s.version and set(self.tags.values()) <= set(kept)
        if older := kept[1:]:
            version = self.pick(older)
            self.check(self.path, self.versions[version], version)
        version, array, values = self.pick(self.lazy)
        try:
            assert_same(array.compute(), values)
        except h5d.StaleError:
            assert version not in kept
        self.check_names()
