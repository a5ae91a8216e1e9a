"""The arrays given to one call: matching their shapes, and choosing blocks within the limit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from dask_h5dist._dask.aligned import (
    Shape,
    cell_bytes,
    check_unknown_blocks,
    common_chunks,
    comparable,
    fit,
    is_unknown,
    parse_distaxes,
    stored_grain,
)
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._dask.memory import limit_in_bytes
from dask_h5dist.errors import ArgumentError
from dask_h5dist.structured import Structured
from dask_h5dist.structured._tree import Attrs, as_leaf, check_labels_agree, list_shapes


class _Structure(NamedTuple):
    """All of a structure but its arrays."""

    paths: list[str]
    ndim: int
    attrs: Attrs

    def rebuild(self, arrays: Iterator[Any]) -> Structured:
        return Structured._of({path: next(arrays) for path in self.paths}, self.ndim, self.attrs)


@dataclass(frozen=True, slots=True)
class Arguments:
    """How to regroup a flat list of arrays into the arguments of the user's function."""

    structures: tuple[_Structure | None, ...]  # None for an argument that is a plain array.

    def regroup(self, arrays: Iterable[Any]) -> list[Any]:
        rest = iter(arrays)
        return [next(rest) if each is None else each.rebuild(rest) for each in self.structures]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Inputs:
    arrays: list[Any]  # Structures are given by their leaves.
    arguments: Arguments
    shape: Shape  # Of the frame: the leading axes, up to the last that may be split.
    axes: tuple[int, ...]  # Those that may be split.
    limit: int

    @classmethod
    def parse(cls, given: Sequence[Any], distaxes: Any, memory_limit: Any) -> Self:
        if not given:
            raise ArgumentError("No array was given; expected at least one.")
        named = {f"array {number}": value for number, value in enumerate(given, 1)}
        check_labels_agree(named.items())
        named = {n: v if isinstance(v, Structured) else as_leaf(v, n.capitalize()) for n, v in named.items()}
        shapes = {name: value.shape for name, value in named.items()}
        axes = parse_distaxes(distaxes, min(map(len, shapes.values())))
        # NumPy would match unequal shapes from the back, so matching them from the front must be asked for.
        ndim = None if isinstance(distaxes, str) else max(axes, default=-1) + 1
        if len({comparable(shape[:ndim]) for shape in shapes.values()}) > 1:
            raise ArgumentError(
                f"The arrays differ in shape: {list_shapes(shapes)}. Pass distaxes=0 for arrays that share "
                "only their rows, and pass by keyword what every call should get whole."
            )
        arrays: dict[str, Any] = {}
        structures: list[_Structure | None] = []
        for name, value in named.items():
            if isinstance(value, Structured):
                arrays |= {f"{path} of {name}": leaf for path, leaf in value.leaves.items()}
                structures.append(_Structure(list(value.leaves), value.ndim, value._attrs))
            else:
                arrays[name] = value
                structures.append(None)
        shape = shapes["array 1"][:ndim]
        check_unknown_blocks(arrays, len(shape))
        return cls(
            arrays=list(arrays.values()),
            arguments=Arguments(tuple(structures)),
            shape=shape,
            axes=axes,
            limit=limit_in_bytes(memory_limit),
        )

    @property
    def bytes_per_cell(self) -> int:
        return sum(cell_bytes(array, len(self.shape)) for array in self.arrays)

    def blocks(self, why_whole: str = "") -> Chunks:
        """The arrays' own blocks, aligned, and cut where they are over the limit."""
        return self._checked(common_chunks(self.arrays, len(self.shape), self.axes, self.limit), why_whole)

    def slabs(self) -> Chunks:
        """Blocks as large as the limit allows."""
        if is_unknown(self.shape):
            raise ArgumentError(f"Cannot cut arrays of shape {self.shape}; call compute_chunk_sizes() first.")
        whole, grain = tuple((size,) for size in self.shape), stored_grain(self.arrays, len(self.shape))
        return self._checked(fit(whole, grain, self.axes, self.bytes_per_cell, self.limit))

    def _checked(self, chunks: Chunks, why_whole: str = "") -> Chunks:
        largest = tuple(map(max, chunks))
        if (least := self.bytes_per_cell * math.prod(largest)) > self.limit:
            remedy = ", or add to distaxes" if math.prod(largest) > 1 and not why_whole else ""
            raise ArgumentError(
                f"memory_limit comes to {self.limit:,} bytes, but the smallest piece of the arrays, of shape "
                f"{largest}, takes {least:,}{why_whole}. Raise the limit, or pass fewer fields{remedy}."
            )
        return chunks
