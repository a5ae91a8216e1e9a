"""Every way of writing, with what must be true wherever it is killed. The soak in ci/ uses them too."""

import os
import warnings
from contextlib import suppress

import dask.array as da
import h5py
import numpy as np
import xarray as xr

import dask_h5dist as h5d
from tests.faults.checks import assert_tidy, contents, whole_contents
from tests.faults.steps import names_in
from tests.support import assert_same


class Protocol:
    """`prepare` a folder, kill `call`, `inspect` what is left, go on with `again`, and see it `finished`."""

    grid = False

    def __init__(self, partitions=2, size=3, width=2):
        self.count, self.size = partitions, size
        self.x = np.random.default_rng(0).integers(1, 1000, (partitions * size, width))
        self.ids = np.arange(len(self.x)) + 100
        self.result, self.result_ids = self.x, self.ids

    def store(self, folder, values, ids, **options):
        # Chunks of two rows straddle partitions of an odd size.
        source = self.lazy(values) if isinstance(values, np.ndarray) else values
        partition_size = "blocks" if self.grid else None
        return h5d.store(source, folder / "s", ids=ids, chunks=2, partition_size=partition_size, **options)

    def lazy(self, values):
        return da.from_array(values, chunks=(self.size, self.x.shape[1] // 2 if self.grid else -1))

    def create(self, folder):
        return h5d.create(folder / "s", self.x.shape, self.x.dtype, partition_size=self.size, ids=self.ids)

    def prepare(self, folder):
        self.store(folder, self.x, self.ids)

    def call(self, folder):
        raise NotImplementedError

    def again(self, folder):
        self.call(folder)

    def inspect(self, folder):
        """Check all that can be read, and return how far the call has come. That never goes down."""
        if not (folder / "s" / "s_ALL.h5").exists():
            return 0
        s = h5d.Store(folder / "s")
        written = s.flags() == "OK"
        assert_same(h5d.read(s.path, unwritten="drop"), self.result[written])
        assert_same(s.ids, self.result_ids)
        with h5py.File(s.master) as file:
            assert_same(file["data"][:][written], self.result[written])
        return int(written.sum())

    def finished(self, folder):
        s = h5d.Store(folder / "s")
        assert_same(h5d.read(s.path), self.result)
        assert_same(s.ids, self.result_ids)
        with h5py.File(s.master) as file:
            assert_same(file["data"][:], self.result)
        assert os.listdir(folder) == ["s"]
        assert_tidy(s.path)


class Resume(Protocol):
    def prepare(self, folder):
        pass

    def call(self, folder):
        self.store(folder, self.x, self.ids, mode="resume")

    def again(self, folder):
        kept = {path: path.stat().st_mtime_ns for path in folder.glob("s/s_*-*") if path.is_file()}
        self.call(folder)
        times = {path.stat().st_mtime_ns for path in folder.glob("s/*.h5")}
        assert times >= set(kept.values()), "A finished partition was written again."


class GridResume(Resume):
    grid = True


class UnknownLengths(Resume):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.mask = self.ids % 3 > 0
        self.result, self.result_ids = self.x[self.mask], self.ids[self.mask]

    def call(self, folder):
        x, ids, mask = (da.from_array(a, chunks={0: self.size}) for a in (self.x, self.ids, self.mask))
        self.store(folder, x[mask], ids[mask], mode="resume")


class CreateAndWrite(Protocol):
    def prepare(self, folder):
        pass

    def call(self, folder):
        with suppress(h5d.ExistsError):
            self.create(folder)
        assert len(list(folder.glob("s/*.h5"))) == self.count + 1
        s = h5d.Store(folder / "s")
        for partition in s.pending():
            s.write(partition.index, self.x[partition.start : partition.stop])

    def again(self, folder):
        self.call(folder)
        # Independent writers do not list the folder, so the next job on the store clears up after them.
        self.store(folder, self.x, self.ids, mode="resume")


class Window(Protocol):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.result = self.x.copy()
        self.result[1:, 0] *= -1

    def call(self, folder):
        h5d.Store(folder / "s")[1:, 0] = da.from_array(self.result[1:, 0], chunks=2)

    def again(self, folder):
        self.call(folder)
        self.store(folder, self.x, self.ids, mode="resume")

    def inspect(self, folder):
        """The region lies in several partitions, and they all change at once."""
        states = [{"data": values.tolist()} for values in (self.x, self.result)]
        return states.index(whole_contents(folder / "s"))


class GridWindow(Window):
    grid = True


class SetFlags(Window):
    def __init__(self, *shape):
        Protocol.__init__(self, *shape)

    def call(self, folder):
        h5d.Store(folder / "s").set_flags(slice(None, None, self.size), "bad")

    def inspect(self, folder):
        assert_same(h5d.read(folder / "s"), self.x)
        flags = h5d.Store(folder / "s").flags().reshape(self.count, -1)
        assert (flags[:, 1:] == "OK").all()
        return [{"OK"}, {"bad"}].index(set(flags[:, 0]))

    def finished(self, folder):
        super().finished(folder)
        assert self.inspect(folder)


class Overwrite(Protocol):
    """The new store is shorter, so some names are reused and some retired."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.result, self.result_ids = -self.x[:-1], -self.ids[:-1]

    def call(self, folder):
        self.store(folder, self.result, self.result_ids, mode="w")

    def inspect(self, folder):
        s = h5d.Store(folder / "s")
        new = len(s) == len(self.result)
        assert whole_contents(s.path) == {"data": (self.result if new else self.x).tolist()}
        assert_same(s.ids, self.result_ids if new else self.ids)
        return int(new)


class GridOverwrite(Overwrite):
    grid = True


class Append(Overwrite):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.added = self.result, self.result_ids
        self.result, self.result_ids = (
            np.vstack([self.x, self.result]),
            np.hstack([self.ids, self.result_ids]),
        )

    def call(self, folder):
        self.store(folder, *self.added, mode="append")

    def has_returned(self, folder):
        """Removing its plan is an append's last act. After that the same call means more rows."""
        return self.inspect(folder) and not any(name.endswith(".plan") for name in os.listdir(folder / "s"))


class Change(Protocol):
    """A call that takes the contents from `old` to `new` at once, beside a tagged version that stays."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.tagged = {"data": self.x.tolist()}
        self.old = self.new = self.tagged

    def prepare(self, folder):
        s = self.store(folder, self.x, self.ids)
        s.tag("first")
        return s

    def again(self, folder):
        if not self.inspect(folder):
            self.call(folder)
        h5d.Store(folder / "s").vacuum()  # Only it and `store` clear up after dead writers.

    def inspect(self, folder):
        assert contents(folder / "s", "first") == self.tagged
        return [self.old, self.new].index(whole_contents(folder / "s"))

    def finished(self, folder):
        assert_tidy(folder / "s")
        assert self.inspect(folder)


class AddVariables(Change):
    """One variable is new, and one is replaced."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.new = {"data": (-self.x).tolist(), "more": (2 * self.x).tolist()}

    def call(self, folder):
        self.store(folder, {"data": self.lazy(-self.x), "more": self.lazy(2 * self.x)}, None, mode="a")


class AddGroup(Change):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.new = {**self.old, "a/b/data": self.x[1:].tolist()}

    def call(self, folder):
        self.store(folder, self.x[1:], None, group="a/b")


class AddTree(Change):
    """Two groups appear together."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.new = {**self.old, "a/v": self.x.tolist(), "b/v": (-self.x).tolist()}

    def call(self, folder):
        nodes = {
            name: xr.Dataset({"v": (("sample", "y"), self.lazy(values))})
            for name, values in (("a", self.x), ("b", -self.x))
        }
        h5d.store(xr.DataTree.from_dict(nodes), folder / "s", mode="a")


class AppendColumns(Change):
    """An append along another dimension than the rows writes every partition again."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.new = {"data": np.hstack([self.x, -self.x]).T.tolist()}  # The rows are the first axis.

    def dataset(self, values):
        return xr.Dataset({"data": (("sample", "y"), self.lazy(values))})

    def prepare(self, folder):
        h5d.store(self.dataset(self.x), folder / "s").tag("first")

    def call(self, folder):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            h5d.store(self.dataset(-self.x), folder / "s", append_dim="y")


class Delete(Change):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.old = {**self.tagged, "more": (-self.x).tolist()}

    def prepare(self, folder):
        super().prepare(folder)
        self.store(folder, {"more": self.lazy(-self.x)}, None, mode="a")

    def call(self, folder):
        del h5d.Store(folder / "s")["more"]


class UpdateAttrs(Change):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.new = {**self.old, "@run": 7, "@title": "calibrated"}

    def call(self, folder):
        h5d.Store(folder / "s").update_attrs({"run": 7, "title": "calibrated"})


class Transaction(Change):
    """It writes one partition twice, and one that it has appended itself."""

    def __init__(self, *shape):
        super().__init__(*shape)
        data = np.vstack([self.x, self.x[:1]])
        data[:, 0], data[0] = -1, -2
        self.new = {"data": data.tolist(), "@run": 7}

    def call(self, folder):
        with h5d.Store(folder / "s").transaction() as t:
            t.store(self.x[:1], ids=[7], mode="append")
            t[:, 0] = -1
            t[0] = -2
            t.update_attrs({"run": 7})


class Restore(Change):
    def __init__(self, *shape):
        super().__init__(*shape)
        self.old = {"data": (-self.x).tolist()}

    def prepare(self, folder):
        super().prepare(folder)[:] = -self.x

    def call(self, folder):
        h5d.Store(folder / "s").restore("first")


class Tag(Restore):
    def call(self, folder):
        h5d.Store(folder / "s").tag("second")

    def inspect(self, folder):
        assert super().inspect(folder) == 0
        is_tagged = h5d.Store(folder / "s").history()[0].tags == ("second",)
        assert not is_tagged or contents(folder / "s", "second") == self.old
        return int(is_tagged)


class Vacuum(Restore):
    """It frees a version between the tagged one and the newest."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.old = {"data": (2 * self.x).tolist()}

    def prepare(self, folder):
        super().prepare(folder)
        h5d.Store(folder / "s")[:] = 2 * self.x

    def call(self, folder):
        h5d.Store(folder / "s").vacuum()

    def inspect(self, folder):
        assert super().inspect(folder) == 0
        history = h5d.Store(folder / "s").history()
        assert len(history) == 2 or contents(folder / "s", history[1].version) == {"data": (-self.x).tolist()}
        return int(len(history) == 2)


class Merge(Protocol):
    out, deletes = "m.h5", False

    def call(self, folder):
        return h5d.merge(folder / "s", self.out and folder / self.out, delete_partitions=self.deletes)

    def target(self, folder):
        return folder / (self.out or "s/s_ALL.h5")

    def inspect(self, folder):
        merged = self.target(folder).exists() and h5d.Store(self.target(folder)).merged
        if merged:
            assert_same(h5d.read(self.target(folder)), self.x)
        if (folder / "s" / "s_ALL.h5").exists() or not (merged and self.deletes):
            try:
                assert_same(h5d.read(folder / "s", unwritten="allow"), self.x)
            except h5d.DamagedError as error:
                assert self.deletes and "finish the merge" in str(error)
        return int(merged)

    def finished(self, folder):
        with h5py.File(self.target(folder)) as file:
            assert not file["data"].is_virtual
            assert_same(file["data"][:], self.x)
            assert_same(file["sample"][:], self.ids)
        if not self.deletes:
            assert len(list(folder.glob("s/s_*-*.h5"))) == self.count
        others = [name for name in names_in(folder) if self.deletes or not name.startswith("s/s_0")]
        master = [] if self.deletes else ["s/s_ALL.h5"]
        assert others == sorted({"s", self.out or "s/s_ALL.h5", *master})


class MergeInPlace(Merge):
    out = None


class DeletingMerge(Merge):
    deletes = True


class DeletingMergeInPlace(Merge):
    out, deletes = None, True


PROTOCOLS = {
    kind.__name__: kind
    for kind in (
        Resume,
        UnknownLengths,
        GridResume,
        CreateAndWrite,
        Window,
        GridWindow,
        SetFlags,
        Overwrite,
        GridOverwrite,
        Append,
        AddVariables,
        AddGroup,
        AddTree,
        AppendColumns,
        Delete,
        UpdateAttrs,
        Transaction,
        Restore,
        Tag,
        Vacuum,
        Merge,
        MergeInPlace,
        DeletingMerge,
        DeletingMergeInPlace,
    )
}
