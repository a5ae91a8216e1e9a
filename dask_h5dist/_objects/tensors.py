"""Strategies for torch tensors, sizes and distributions. torch is imported only to read one of them."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist._objects.datasets import read_array_node, read_in_memory, write_array_node
from dask_h5dist._objects.nodes import text_attribute, unsupported, where
from dask_h5dist._objects.read import read_eagerly
from dask_h5dist._objects.strategies import Builtin
from dask_h5dist._objects.write import write_member
from dask_h5dist.errors import UnsupportedError

# Present where NumPy lacks the tensor's dtype and the data was widened, which changes no value.
TORCH_DTYPE = "torch_dtype"
_WIDENED = {
    "bfloat16": "float32",
    "float8_e4m3fn": "float32",
    "float8_e4m3fnuz": "float32",
    "float8_e5m2": "float32",
    "float8_e5m2fnuz": "float32",
    "complex32": "complex64",
}

# The attributes from which each distribution is constructed again. "probs" also stands for "logits".
_DISTRIBUTIONS = {
    **dict.fromkeys(("Cauchy", "Gumbel", "Laplace", "LogNormal", "Normal"), ("loc", "scale")),
    **dict.fromkeys(("Bernoulli", "Categorical", "Geometric", "OneHotCategorical"), ("probs",)),
    **dict.fromkeys(("Binomial", "Multinomial", "NegativeBinomial"), ("total_count", "probs")),
    **dict.fromkeys(("Exponential", "Poisson"), ("rate",)),
    **dict.fromkeys(("HalfCauchy", "HalfNormal"), ("scale",)),
    "Beta": ("concentration1", "concentration0"),
    "Chi2": ("df",),
    "Dirichlet": ("concentration",),
    "Gamma": ("concentration", "rate"),
    "Independent": ("base_dist", "reinterpreted_batch_ndims"),
    "LowRankMultivariateNormal": ("loc", "cov_factor", "cov_diag"),
    "MixtureSameFamily": ("mixture_distribution", "component_distribution"),
    "MultivariateNormal": ("loc", "scale_tril"),
    "Pareto": ("scale", "alpha"),
    "StudentT": ("df", "loc", "scale"),
    "Uniform": ("low", "high"),
    "VonMises": ("loc", "concentration"),
    "Weibull": ("scale", "concentration"),
}


def installed_torch() -> Any:
    """Return the torch module, or None where it is not installed."""
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def torch_versions() -> dict[str, str]:
    torch = installed_torch()
    return {} if torch is None else {"torch": str(torch.__version__).partition("+")[0]}


def is_tensor(value: object) -> bool:
    # If torch has not been imported, the value cannot be a tensor.
    torch = sys.modules.get("torch")
    return torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)


def to_numpy(tensor: Any) -> tuple[Array, str | None]:
    """Return a tensor's data, and the name of its dtype if the data had to be widened."""
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        tensor = tensor.detach().cpu()
        if name in _WIDENED:
            return tensor.to(getattr(installed_torch(), _WIDENED[name])).numpy(force=True), name
        return tensor.numpy(force=True), None
    except (RuntimeError, TypeError) as error:
        raise unsupported(f"the tensor is not a dense array of numbers ({error}).") from error


def read_tensor(node: h5py.Dataset) -> Any:
    array = read_array_node(node)
    if not isinstance(array, np.ndarray) or (torch := installed_torch()) is None:
        return array
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    name = text_attribute(node, TORCH_DTYPE)
    dtype = getattr(torch, name) if name in _WIDENED else tensor.dtype
    return tensor.to(device=torch.get_default_device(), dtype=dtype)


def read_size(node: h5py.Dataset) -> Any:
    lengths = [int(length) for length in read_in_memory(node)]
    torch = installed_torch()
    return tuple(lengths) if torch is None else torch.Size(lengths)


class _TorchBacked(Builtin):
    def metadata(self) -> Mapping[str, str]:
        return torch_versions()


class Tensor(_TorchBacked):
    name = "torch"

    def applies(self, value: Any) -> bool:
        return is_tensor(value)

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        array, torch_dtype = to_numpy(value)
        node = write_array_node(group, name, array)
        if torch_dtype is not None:
            node.attrs[TORCH_DTYPE] = torch_dtype

    def read(self, node: h5py.Dataset) -> Any:
        return read_tensor(node)


class Size(_TorchBacked):
    name = "torch_size"

    def applies(self, value: Any) -> bool:
        torch = sys.modules.get("torch")
        return torch is not None and type(value) is torch.Size

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        write_array_node(group, name, np.array(value, np.int64))

    def read(self, node: h5py.Dataset) -> Any:
        return read_size(node)


class Distribution(_TorchBacked):
    name = "torch_distribution"

    def applies(self, value: Any) -> bool:
        torch, name = sys.modules.get("torch"), type(value).__name__
        return (
            torch is not None and name in _DISTRIBUTIONS and type(value) is getattr(torch.distributions, name)
        )

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        node = group.create_group(name, track_order=True)
        node.attrs["distribution"] = type(value).__name__
        arguments = {}
        for parameter in _DISTRIBUTIONS[type(value).__name__]:
            # Converting between the two is lossy at the extremes, so the one that was given is kept.
            if parameter == "probs" and getattr(value, "_param", None) is not value.probs:
                parameter = "logits"
            keyword = "base_distribution" if parameter == "base_dist" else parameter
            arguments[keyword] = getattr(value, parameter)
        arguments["validate_args"] = value._validate_args
        write_member(node, "arguments", arguments, "")

    def read(self, node: h5py.Group) -> Any:
        name, torch = node.attrs["distribution"], installed_torch()
        if torch is None:
            raise UnsupportedError(
                f"{where(node)} is a torch distribution. Install torch, or leave it out with fields=."
            )
        if name not in _DISTRIBUTIONS:
            raise ValueError(f"unknown distribution {name!r}")
        return getattr(torch.distributions, name)(**read_eagerly(node, "arguments"))


STRATEGIES = (Tensor(), Size(), Distribution())
