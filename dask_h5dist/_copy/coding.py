"""The codec and chunks that the caller wants, and what they mean for one array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dask_h5dist._codecs.pipeline import COMPRESSIONS
from dask_h5dist._model.arguments import as_integer, parse_count, some
from dask_h5dist._model.chunking import fit_chunks, parse_chunks
from dask_h5dist._model.nesting import shown
from dask_h5dist.errors import ArgumentError, UnknownNameError

KEEP, AUTO = "keep", "auto"
_HIGHEST_LEVELS = {"gzip": 9, "zstd": 22}

Shape = tuple[int, ...]


def _parse_rule(given: Any) -> str | int | Shape:
    if given is True or (isinstance(given, str) and given == AUTO):
        return AUTO
    is_shape = isinstance(given, tuple | list)
    sizes = tuple(as_integer(size) or 0 for size in (given if is_shape else [given]))
    if min(sizes, default=0) < 1:
        raise ArgumentError(
            f"chunks has {shown(given)}; expected 'auto', a positive number of rows, or a size for each axis."
        )
    return sizes if is_shape else sizes[0]


@dataclass(frozen=True, slots=True, eq=False)
class Coding:
    compression: str | None
    level: int | None
    chunks: Any  # None, a rule for every array, or a rule by the absolute name of each.

    @classmethod
    def parse(cls, compression: Any, level: Any, chunks: Any) -> Self:
        choices = (KEEP, *COMPRESSIONS)
        if compression is not None and not (isinstance(compression, str) and compression in choices):
            names = ", ".join(map(repr, choices))
            raise ArgumentError(f"compression={shown(compression)}; expected {names} or None.")
        if level is not None:
            if compression not in _HIGHEST_LEVELS:
                raise ArgumentError("A level needs compression='gzip' or 'zstd'; the others have none.")
            level = parse_count(level, "level", 1, _HIGHEST_LEVELS[compression] + 1)
        if isinstance(chunks, Mapping):
            chunks = {f"/{str(name).strip('/')}": _parse_rule(rule) for name, rule in chunks.items()}
        elif chunks is not None:
            chunks = _parse_rule(chunks)
        return cls(compression, level, chunks)

    @property
    def keeps_codec(self) -> bool:
        return self.compression == KEEP

    def codec_or(self, kept: str | None) -> Any:
        return kept if self.keeps_codec else self.compression

    def check_applies(self, ranks: Mapping[str, int]) -> None:
        """Raise if `chunks` is for an array that is not among these, which are given by absolute name."""
        if isinstance(self.chunks, tuple) and len(self.chunks) not in ranks.values():
            raise ArgumentError(f"chunks={self.chunks} suits no array: none has {len(self.chunks)} axes.")
        for name, rule in self.chunks.items() if isinstance(self.chunks, dict) else ():
            if name not in ranks:
                raise UnknownNameError(f"chunks names {name!r}; expected some of {some(list(ranks))}.")
            if not ranks[name] or (isinstance(rule, tuple) and len(rule) != ranks[name]):
                raise ArgumentError(f"chunks has {rule!r} for {name!r}, which has {ranks[name]} axes.")

    def chunks_for(
        self, name: str, shape: Shape, itemsize: int, limits: Sequence[int] | None = None
    ) -> Shape | None:
        """None where the caller leaves the choice. Chunks are cut down to `limits`, by default the shape."""
        rule = self.chunks.get(name) if isinstance(self.chunks, dict) else self.chunks
        if rule is None or not shape or (isinstance(rule, tuple) and len(rule) != len(shape)):
            return None
        if rule == AUTO:
            return fit_chunks(shape, itemsize)
        wanted = rule if isinstance(rule, tuple) else (rule, *shape[1:])
        sizes = tuple(max(1, min(pair)) for pair in zip(wanted, limits or shape, strict=True))
        return parse_chunks(sizes, sizes[1:], itemsize, name)
