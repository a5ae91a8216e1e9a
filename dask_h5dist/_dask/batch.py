"""A batch: jobs and regions that are planned in turn, written by one graph, and committed together."""

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dask_h5dist._dask.map_blocks import Blocks, map_blocks_then
from dask_h5dist._dask.regions import RegionValue, plan_regions, publisher
from dask_h5dist._dask.start import start_table, write_block
from dask_h5dist._dask.table import Table
from dask_h5dist._io import storage
from dask_h5dist._model.master import Master
from dask_h5dist._model.plan import Plan
from dask_h5dist._store.locate import Target
from dask_h5dist._store.plans import is_committed, running
from dask_h5dist._store.regions import Draft, publish_drafts
from dask_h5dist._store.staged import planned_change, require_written
from dask_h5dist._store.templates import seal_if_filled
from dask_h5dist._store.transaction import Transaction


@dataclass(frozen=True, slots=True, eq=False)
class _Ending:
    """What the last step needs. With ``compute=False`` it travels with a task."""

    transaction: Transaction
    plans: list[tuple[Path, Plan]] = field(default_factory=list)
    edited: list[Master] = field(default_factory=list)  # The version that regions were planned on, if any.

    def finish(self, publish: Callable[[list[Draft]], None], results: Sequence[Any]) -> None:
        for _, plan in self.plans:
            require_written(self.transaction.path, plan)
        if drafts := [result for result in results if isinstance(result, Draft)]:
            publish(drafts)

    def remove_plans(self) -> None:
        """The transaction's folder keeps the files of its jobs for as long as they are needed."""
        for path, _ in self.plans:
            storage.delete(path)

    def seal(self) -> None:
        for master in self.edited[:1]:
            seal_if_filled(master)

    def commit(self, then: Callable[[Path], Any], results: Sequence[Any]) -> Any:
        """The last task of a lazy batch. Dask may run it again."""
        transaction = self.transaction
        if not any(is_committed(transaction.path, plan.job) for _, plan in self.plans[:1]):
            with transaction:
                self.finish(lambda drafts: publish_drafts(transaction, self.edited[0], drafts), results)
        else:
            transaction.discard()
        self.remove_plans()
        self.seal()
        return then(transaction.path)


class Batch:
    """Its transaction must have been entered, and shows each job as soon as that is planned.

    So nothing may read the partitions of a job before `write`. All lengths must be known.
    """

    def __init__(
        self, transaction: Transaction, stack: ExitStack, *, progress: bool | None, scheduler: Any
    ) -> None:
        """What the `stack` is given undoes the jobs, and must be left before the transaction."""
        self.transaction, self._stack = transaction, stack
        self._ending = _Ending(transaction)
        self._grids: list[Blocks] = []
        self._run_options: dict[str, Any] = {"progress": progress, "scheduler": scheduler}
        stack.callback(self._ending.remove_plans)

    def target(self, group: str) -> Target:
        return Target(self.transaction.draft(), group)

    def store(self, table: Table, group: str, **options: Any) -> None:
        """The options are those of `start_table`."""
        job, grids, _, _ = start_table(
            table, self.target(group), transaction=self.transaction, **self._run_options, **options
        )
        assert job.plan is not None and job.finish.plan is not None
        self._ending.plans.append((job.finish.plan, job.plan))
        self.transaction.add(planned_change(self.transaction.path, job.finish.plan, job.plan))
        self._grids += [grid.bound_to(write_block) for grid in grids]

    def assign(self, values: Sequence[RegionValue]) -> None:
        if values:
            self._ending.edited.append(values[0].master)
            self._grids += plan_regions(self.transaction, values, self._run_options["scheduler"])

    def write(self) -> None:
        """Run the graph. The caller commits, by leaving the transaction."""
        ending = self._ending
        for _, plan in ending.plans:
            self._stack.enter_context(running(plan.job))

        def publish(drafts: list[Draft]) -> None:
            publisher(self.transaction, ending.edited[0], self._run_options["scheduler"])(drafts)

        map_blocks_then(
            "store", operator.call, partial(ending.finish, publish), self._grids, **self._run_options
        )
        ending.seal()

    def postpone(self, then: Callable[[Path], Any]) -> Any:
        """A Dask collection that runs the graph and commits."""
        commit = partial(self._ending.commit, then)
        lazy = map_blocks_then(
            "store", operator.call, commit, self._grids, compute=False, **self._run_options
        )
        self._stack.pop_all()
        return lazy
