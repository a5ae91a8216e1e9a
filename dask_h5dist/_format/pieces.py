"""The sources inside pickled `Samples` and XFEL keys. Each turns into today's class as it is loaded."""

from typing import Any

from dask_h5dist._model import source
from dask_h5dist._model.source import Box, Piece

__all__ = ["Box", "Contract", "Piece", "Source"]


class Contract(source.DatasetSpec):
    __slots__ = ()

    def __setstate__(self, state: list[Any]) -> None:
        object.__setattr__(self, "__class__", source.DatasetSpec)
        source.DatasetSpec.__init__(self, *state)


class Source(source.Source):
    __slots__ = ()

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        object.__setattr__(self, "__class__", source.Source)
        options = {name: state[1][name] for name in ("gaps", "overlaps", "chunks", "bounds")}
        source.Source.__init__(self, state[1]["shape"], state[1]["dtype"], state[1]["pieces"], **options)
