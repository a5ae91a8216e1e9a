"""A value that is written to a region of an HDF5 dataset, in the form in which the dataset holds it."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import h5py
import numpy as np

from dask_h5dist._api.assigning import for_region
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._model.attributes import is_packed
from dask_h5dist._model.compatibility import Destination
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.names import DEFAULT_DIM, check_name
from dask_h5dist._to_hdf5.target import TargetDataset, existing_target, resolve
from dask_h5dist._xarray.conventions import Scales, netcdf_attrs


def as_in_dataset(file: Any, name: str, region: Any, value: Any) -> Any:
    """`for_region` for a dataset of one HDF5 file or of an open group."""
    check_name(name.removeprefix("/") if isinstance(name, str) else name, "The dataset")
    path, name, group = resolve(file, name)
    target = existing_target(path, name, group)
    with open_ordinary(path) if group is None else nullcontext(group) as root:
        describe = partial(_destination, root[name], target)
        return for_region(value, region, "The source", describe, to_integers=target.dtype.kind in "iu")


def _destination(dataset: h5py.Dataset, target: TargetDataset) -> Destination:
    scales = Scales(dataset.parent).of(dataset)
    labels = [axis.label for axis in dataset.dims] if "DIMENSION_LABELS" in dataset.attrs else []
    defaults = [DEFAULT_DIM, *(f"dim_{axis}" for axis in range(len(scales)))]
    dims = tuple(
        scale.name if scale else (labels and labels[axis]) or defaults[axis]
        for axis, scale in enumerate(scales)
    )
    coordinates = {scale.name: dataset.file[scale.path] for scale in scales if scale and not scale.bare}

    def numbers(dim: str, key: Any) -> Array | None:
        found = coordinates.get(dim)
        is_plain = found is not None and found.dtype.kind in "iuf" and not is_packed(found.attrs)
        return np.asarray(found)[key] if is_plain else None

    return Destination(
        what=f"{target.name!r} in {target.path}",
        dims=dims,
        shape=target.shape,
        dtype=target.dtype,
        attrs=netcdf_attrs(dataset),
        labels=numbers,
    )
