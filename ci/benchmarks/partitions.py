"""What ten times the partitions cost."""

import math
import pickle
from functools import partial

import dask
import dask.array as da
from measure import at_most, clear, in_turns, table, targets, workspace

import dask_h5dist as h5d

COUNTS = (1_000, 10_000)


def task_bytes(lazy):
    """The largest ordinary task, and the largest of those that gather, and so must name, the others."""
    tasks = dict(dask.optimize(lazy)[0].dask).values()
    sizes = [(len(getattr(task, "dependencies", ())) > 8, len(pickle.dumps(task))) for task in tasks]
    return [
        max((size for gathers, size in sizes if gathers == wanted), default=0) for wanted in (False, True)
    ]


def ones(count):
    return da.ones((4 * count, 256), chunks=(4, 256))


def jobs_for(count, folder):
    """The jobs to time, in an order that gives each its input."""
    folder.mkdir()
    x = ones(count)
    path, merged, mixed = folder / "x", folder / "x.h5", folder / "mixed"
    return {
        "store": (partial(h5d.store, x, path), partial(clear, path)),
        "open": (partial(h5d.load, path),),
        "load": (lambda: h5d.load(path).max().compute(),),
        "merge": (partial(h5d.merge, path, merged), partial(clear, merged)),
        "verify": (lambda: h5d.Store(path).verify(),),
        "shuffle": (partial(h5d.shuffle, path, mixed, partitions=count), partial(clear, mixed)),
    }


def weigh(count, folder):
    """The sizes of tasks, once the jobs have left their store in the folder."""
    path = folder / "x"
    graphs = {
        "store": h5d.store(ones(count), folder / "lazy", compute=False),
        "load": h5d.load(path),
        "merge": h5d.merge(path, folder / "lazy.h5", compute=False),
        "shuffle": h5d.shuffle(path, folder / "lazy-mixed", partitions=count, compute=False),
    }
    return {name: task_bytes(lazy) for name, lazy in graphs.items()}


def main():
    few, many = {}, {}
    with workspace() as folder:
        short, long = (jobs_for(count, folder / str(count)) for count in COUNTS)
        for name in short:
            found = in_turns({"few": short[name], "many": long[name]}, runs=3, patience=math.inf)
            few[name], many[name] = found["few"][0], found["many"][0]
        small, large = (weigh(count, folder / str(count)) for count in COUNTS)
    rows = [[name, f"{few[name]:.2f}", f"{many[name]:.2f}"] for name in few]
    table("Seconds with partitions of 8 KiB", ["job", "1,000", "10,000"], rows)
    header = ["job", "largest at 1,000", "10,000", "gathering at 1,000", "10,000"]
    rows = [[n, *(f"{sizes[n][kind]:,}" for kind in (0, 1) for sizes in (small, large))] for n in small]
    table("Pickled bytes of a task", header, rows)
    ratios = [
        at_most(f"{name}: 10,000 / 1,000", many[name] / few[name], 12) for name in few if name != "open"
    ]
    targets("Targets for scale", [*ratios, at_most("10,000: open / load", many["open"] / many["load"], 0.05)])


if __name__ == "__main__":
    main()
