"""A view as an array that reads when it is indexed, which is what `dask.array.from_array` expects."""

from typing import Any

import numpy as np

from dask_h5dist._dask.block_sizes import parse_blocks
from dask_h5dist._dask.parallel import read_view
from dask_h5dist._model.dtypes import Array
from dask_h5dist._read.view import View
from dask_h5dist.errors import ArgumentError


class EagerArray:
    """Each index applies to its own axis, as in h5py."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.shape, self.dtype, self.ndim = view.shape, view.dtype, len(view.shape)
        self.chunks = tuple(max(1, *sizes) for sizes in parse_blocks(view, None))

    def __repr__(self) -> str:
        return f"<EagerArray: {self.dtype} {self.shape}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar has no length.")
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self._view.select(key).read()[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("The values are in files, so an array of them is a copy; drop copy=False.")
        return np.asarray(read_view(self._view), dtype)

    def __dask_tokenize__(self) -> str:
        return self._view.token(self._view.source_token())
