"""Arithmetic and reductions, leaf by leaf."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dask_h5dist._dask.aligned import is_unknown, parse_axes
from dask_h5dist._dask.compat import elemwise, refuse_under_planning
from dask_h5dist._dask.table import is_lazy
from dask_h5dist.errors import ArgumentError, UnsupportedError
from dask_h5dist.structured._tree import Leaves, check_lengths_known, noting_field

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("lshift", "rshift", "and", "xor", "or")


class Operand(NamedTuple):
    """A structure's leaves or one plain value, and the number of axes that take part in broadcasting."""

    value: Any
    ndim: int
    is_tree: bool


def _check(operands: Sequence[Operand], paths: list[str]) -> None:
    shapes = []
    for value, ndim, is_tree in operands:
        if is_tree and (odd := set(value).symmetric_difference(paths)):
            raise ArgumentError(
                f"The structures must have the same fields, but only one of them has {sorted(odd)}."
            )
        shapes.append((value[paths[0]] if is_tree else value).shape[:ndim] if ndim else ())
    try:
        np.broadcast_shapes(*(shape for shape in shapes if not is_unknown(shape)))
    except ValueError:
        raise ArgumentError(f"The shapes {shapes} cannot be broadcast together.") from None


def _check_blocks(arrays: Sequence[Any]) -> None:
    for axis in range(1, 1 + max((array.ndim for array in arrays), default=0)):
        if len({a.chunks[-axis] for a in arrays if a.ndim >= axis and a.shape[-axis] != 1}) > 1:
            refuse_under_planning("combine arrays whose blocks differ", "rechunk() them alike")


def call_leafwise(func: Callable[..., Any], operands: Sequence[Operand]) -> Leaves:
    """Operands broadcast against the structure's shape, never against the further axes of a field."""
    paths = next(list(operand.value) for operand in operands if operand.is_tree)
    _check(operands, paths)
    results = {}
    for path in paths:
        values = [operand.value[path] if operand.is_tree else operand.value for operand in operands]
        check_lengths_known(filter(is_lazy, values), "do arithmetic on arrays")
        trailing = [v.ndim - o.ndim if o.is_tree else 0 for v, o in zip(values, operands, strict=True)]
        if len({*trailing, 0}) > 2:
            raise ArgumentError(f"The field {path!r} has another number of axes in each structure.")
        padding = (..., *[None] * max(trailing))
        arguments = [
            value[padding] if operand.ndim and own < max(trailing) else value
            for value, operand, own in zip(values, operands, trailing, strict=True)
        ]
        _check_blocks(list(filter(is_lazy, arguments)))
        with noting_field(path):
            results[path] = func(*arguments)
    return results


def call_ufunc(ufunc: Any, options: dict[str, Any], *values: Any) -> Any:
    if not options or not any(map(is_lazy, values)):
        return ufunc(*values, **options)
    if ufunc.nout > 1:
        raise UnsupportedError(
            f"{ufunc.__name__} takes no {list(options)} on lazy fields; use astype() first."
        )
    # Dask would apply dtype= after the ufunc, by when the narrower type has overflowed.
    return elemwise(partial(ufunc, **options), *values)


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: "Leafwise", axis: Any = None, **options: Any) -> Any:
        return self._reduced(name, axis, options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"""The `{name}` of each field, over `axis` of the structure or else over all it holds.

    Examples
    --------
    >>> h5d.structured.Structured({{"x": np.ones((2, 3))}}).{name}(axis=0).shape
    (3,)
    """
    return method


class Leafwise(NDArrayOperatorsMixin):
    """The operators and reductions of a structure."""

    __slots__ = ("_leaves", "_ndim")

    _leaves: Leaves
    _ndim: int

    @classmethod
    def _of(cls, leaves: Leaves, ndim: int) -> Self:
        raise NotImplementedError

    def _reduced(self, name: str, axis: Any, options: dict[str, Any]) -> Self:
        axes = None if axis is None else parse_axes(axis, self._ndim, "axis")
        if name in ("min", "max"):
            check_lengths_known(self._leaves.values(), f"take the {name} of arrays")
        elif name in ("std", "var") and any(map(is_lazy, self._leaves.values())):
            refuse_under_planning(f"take the {name}", "call compute() first")
        leaves = {path: getattr(leaf, name)(axis=axes, **options) for path, leaf in self._leaves.items()}
        if options.get("keepdims"):
            return self._of(leaves, self._ndim)
        return self._of(leaves, 0 if axes is None else self._ndim - len(axes))

    sum, prod, mean, std, var = map(_reduction, ("sum", "prod", "mean", "std", "var"))
    min, max, any, all = map(_reduction, ("min", "max", "any", "all"))


if not TYPE_CHECKING:
    # A structure never changes, so `s += 1` binds the name to a new one, as it does for a tuple.
    for _name in (*_ARITHMETIC, *_BITWISE):
        setattr(Leafwise, f"__i{_name}__", getattr(Leafwise, f"__{_name}__"))
