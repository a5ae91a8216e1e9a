"""The strategy of last resort, which both the writer and the reader must ask for."""

import pickle
import platform
from collections.abc import Mapping
from typing import Any

import h5py

from dask_h5dist._objects.nodes import PICKLE, load_state, unsupported, where
from dask_h5dist._objects.scalars import read_bytes_node, write_bytes_node
from dask_h5dist._objects.strategies import Builtin
from dask_h5dist.errors import FormatError, UnsupportedError


def require_permission(node: h5py.Dataset) -> None:
    if not load_state().allow_pickle:
        raise UnsupportedError(
            f"{where(node)} is a pickle, and loading one can run code. Pass allow_pickle=True if you trust "
            "the file, or leave the member out with fields=."
        )


def unpickle(data: bytes, node: Any) -> Any:
    """Run Python's own unpickler, which the caller has allowed."""
    try:
        return pickle.loads(data)
    except Exception as error:
        raise FormatError(
            f"The pickle in {where(node)} failed to load: {type(error).__name__}: {error}"
        ) from error


class Pickled(Builtin):
    name = PICKLE

    def metadata(self) -> Mapping[str, str]:
        return {"python": platform.python_version()}

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        try:
            data = pickle.dumps(value, protocol=5)
        except (AttributeError, RecursionError, TypeError, pickle.PicklingError) as error:
            raise unsupported(f"no strategy applies to it, and pickle failed too: {error}.") from error
        write_bytes_node(group, name, data)

    def read(self, node: h5py.Dataset) -> Any:
        require_permission(node)
        return unpickle(read_bytes_node(node), node)
