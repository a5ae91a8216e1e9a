"""One array from several inputs, joined along their rows."""

from collections.abc import Sequence
from typing import Any

from dask_h5dist._inputs.chosen import ChosenDataset, choose_datasets
from dask_h5dist._inputs.concat import concatenate
from dask_h5dist._inputs.container import Container
from dask_h5dist._inputs.discover import list_inputs
from dask_h5dist._inputs.meaning import warn_of_mixed_meanings
from dask_h5dist._io import storage
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.source import Source


@remembering()
def open_source(given: Any, name: Any = None, version: Any = None) -> Source:
    """One array from anything that `load` accepts."""
    return joined_source(*choose_datasets(list_inputs(given, version), name))


def joined_source(inputs: Sequence[Container], name: str | None) -> Source:
    sources = [inputs[0].source(name)]
    is_named = name is not None or any(isinstance(entry, ChosenDataset) for entry in inputs)
    if not is_named and len(inputs) > 1 and inputs[0].master is None and not sources[0].gaps:
        # A file that holds some other dataset alone is an error, not more of the same.
        name = next(
            (piece.spec.dataset for piece in sources[0].pieces if piece.path == str(inputs[0].path)), None
        )
    sources += storage.for_each(lambda entry: entry.source(name), inputs[1:], inputs[0].path)
    source = concatenate(sources, [entry.label for entry in inputs])
    warn_of_mixed_meanings(inputs, [name])
    return source
