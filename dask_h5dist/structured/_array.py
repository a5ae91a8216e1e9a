"""The array of structures."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import dask.array as da
import dask.threaded
import numpy as np
from dask.base import DaskMethodsMixin, tokenize
from dask.utils import format_bytes

from dask_h5dist._dask.aligned import Shape, is_unknown
from dask_h5dist._dask.compat import optimize_arrays, refuse_under_planning
from dask_h5dist._dask.table import Table, flatten, is_lazy
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.values import plain_array
from dask_h5dist.errors import ArgumentError, UnknownNameError, UnsupportedError
from dask_h5dist.structured import _convert, _tree
from dask_h5dist.structured._indexing import index_leaves
from dask_h5dist.structured._leafwise import Leafwise, Operand, call_leafwise, call_ufunc
from dask_h5dist.structured._tree import Attrs, Leaves

if TYPE_CHECKING:
    import xarray

_MAX_SHOWN_FIELDS = 40


class Structured(Leafwise, DaskMethodsMixin):  # type: ignore[misc]
    """A tree of arrays that is indexed and computed as one array of structures.

    ``s["E/x"]`` and ``s.E.x`` give a field, or the structure below a group; a list of names gives a
    structure of those. Any other index, and every operator and ufunc, applies to each field. A structure
    never changes, and ``compute()`` gives one whose fields are NumPy arrays.

    Parameters
    ----------
    fields : mapping
        Dask or NumPy arrays, further mappings, or structures. A name may be a path such as "E/x".
    ndim : int, optional
        The number of leading axes that the fields share; by default all those of the field with the
        fewest. Further axes belong to the field, like the pixels of an image beside its ID.
    attrs : mapping, optional
        Attributes by the path of their field or group; "" is the structure itself.

    Examples
    --------
    >>> s = h5d.structured.Structured({"id": np.arange(3), "E": {"x": da.ones(3), "y": da.zeros(3)}})
    >>> s
    <Structured shape=(3,), 72 B, lazy>
      id   int64
      E/x  float64
      E/y  float64
    >>> (s[s.id > 0].E + 1).compute().x
    array([2., 2.])
    """

    _attrs: Attrs

    def __init__(
        self,
        fields: "Mapping[str, Any] | Structured",
        *,
        ndim: int | None = None,
        attrs: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(fields, Mapping | Structured):
            raise ArgumentError(f"The fields are {shown(fields)}; expected a mapping of names to arrays.")
        pairs, owners = [], Attrs()
        given = [("", fields)] if isinstance(fields, Structured) else list(flatten(fields))
        _tree.check_labels_agree(given)
        for path, value in given:
            if isinstance(value, Structured):
                prefix = f"{path}/" if path else ""
                pairs += [(prefix + inner, leaf) for inner, leaf in value._leaves.items()]
                owners |= {(prefix + inner).rstrip("/"): own for inner, own in value._attrs.items()}
            else:
                pairs.append((path, _tree.as_leaf(value, f"The field {path!r}")))
        _tree.check_paths([path for path, _ in pairs])
        leaves = dict(pairs)
        self.__setstate__((leaves, _tree.shared_ndim(leaves, ndim), {}))
        attrs = attrs or {}
        if not isinstance(attrs, Mapping) or not all(isinstance(own, Mapping) for own in attrs.values()):
            raise ArgumentError(f"attrs is {shown(attrs)}; expected a mapping of attributes for each path.")
        owners |= {self._checked_path(owner): dict(own) for owner, own in attrs.items()}
        self._attrs.update({owner: dict(own) for owner, own in owners.items() if own})

    def __getstate__(self) -> tuple[Leaves, int, Attrs]:
        return self._leaves, self._ndim, self._attrs

    def __setstate__(self, state: tuple[Leaves, int, Attrs]) -> None:
        for name, value in zip(("_leaves", "_ndim", "_attrs"), state, strict=True):
            object.__setattr__(self, name, value)

    @classmethod
    def _of(cls, leaves: Leaves, ndim: int, attrs: Attrs | None = None) -> Self:
        """Build a structure from flat leaves, dropping the attributes of paths that it lacks."""
        owners = {"", *leaves, *_tree.parent_paths(leaves)}
        leaves = {
            path: leaf if is_lazy(leaf) else plain_array(leaf, f"The field {path!r}")
            for path, leaf in leaves.items()
        }
        kept = {owner: dict(own) for owner, own in (attrs or {}).items() if own and owner in owners}
        self = cls.__new__(cls)
        self.__setstate__((leaves, _tree.shared_ndim(leaves, ndim), kept))
        return self

    @property
    def shape(self) -> Shape:
        """The axes that all fields share. A length is NaN after a lazy mask."""
        return tuple(next(iter(self._leaves.values())).shape[: self._ndim])

    @property
    def ndim(self) -> int:
        """The number of axes that all fields share."""
        return self._ndim

    @property
    def size(self) -> int:
        """The number of structures."""
        return math.prod(self.shape)  # NaN after a lazy mask, as in Dask.

    @property
    def nbytes(self) -> int:
        """The size of all fields in memory."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves.values())

    @property
    def dtype(self) -> DType:
        """The nested NumPy record type."""
        return _tree.nested_dtype(_tree.nest(self._leaves), self._ndim)

    @property
    def leaves(self) -> dict[str, Any]:
        """Every field by its path."""
        return dict(self._leaves)

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes of the group itself."""
        return self.attrs_of("")

    def attrs_of(self, path: str) -> dict[str, Any]:
        """A copy of the attributes of a field or group. Indexing keeps them, and arithmetic drops them.

        Examples
        --------
        >>> s = h5d.structured.Structured({"E/x": np.ones(3)}, attrs={"E/x": {"unit": "V/m"}})
        >>> s[1:].E.attrs_of("x")
        {'unit': 'V/m'}
        """
        return dict(self._attrs.get(self._checked_path(path), {}))

    def keys(self) -> list[str]:
        """The names of the fields and groups at the top.

        Examples
        --------
        >>> h5d.structured.Structured({"E/x": [1], "E/y": [2], "id": [3]}).keys()
        ['E', 'id']
        """
        return list(dict.fromkeys(path.split("/")[0] for path in self._leaves))

    def _checked_path(self, path: Any) -> str:
        if not isinstance(path, str) or (path.strip("/") and path not in self):
            raise UnknownNameError(
                f"The structure has no field {path!r}; it has {list(self._leaves)!s:.400}."
            )
        return path.strip("/")

    def __contains__(self, path: object) -> bool:
        if not isinstance(path, str):
            return False
        return path.strip("/") in self._leaves or bool(_tree.below(self._leaves, path.strip("/")))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            path = self._checked_path(key)
            if not path or path in self._leaves:
                return self._leaves[path] if path else self
            return self._of(_tree.below(self._leaves, path), self._ndim, _tree.below(self._attrs, path))
        if isinstance(key, list) and key and all(isinstance(name, str) for name in key):
            groups = [f"{self._checked_path(name)}/".lstrip("/") for name in key]
            chosen = {p: a for group in groups for p, a in self._leaves.items() if f"{p}/".startswith(group)}
            return self._of(chosen, self._ndim, self._attrs)
        leaves = index_leaves(self._leaves, self.shape, key)
        path = next(iter(leaves))
        return self._of(leaves, self._ndim + leaves[path].ndim - self._leaves[path].ndim, self._attrs)

    def __getattr__(self, name: str) -> Any:
        # Dask takes an attribute called "dask" for the graph, and one called "expr" for its plan.
        if name.startswith("_") or name in ("dask", "expr"):
            raise AttributeError(name)
        if name == "to_dask_array" and da.array_expr_enabled():
            # Dask's query planning calls this for `x * s`, instead of deferring to our operator.
            return partial(refuse_under_planning, "combine an array with a structure", "put that first")
        if name not in self:
            raise AttributeError(f"The structure has no field or attribute {name!r}; it has {self.keys()}.")
        return self[name]

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise UnsupportedError("A structure never changes; assign() and apply() give a new one.")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        self[name] = value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in self.keys() if name.isidentifier())]

    def __len__(self) -> int:
        if not self._ndim or is_unknown(self.shape[:1]):
            remedy = "call compute_chunk_sizes()" if self._ndim else "to_dict() gives its values"
            raise UnsupportedError(f"A structure of shape {self.shape} has no length; {remedy}.")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise UnsupportedError("A structure is neither true nor false; test one of its fields.")

    def __repr__(self) -> str:
        size = "unknown size" if is_unknown(self.shape) else format_bytes(self.nbytes)
        lines = [f"<Structured shape={self.shape}, {size}, {'lazy' if self._lazy_leaves() else 'in memory'}>"]
        shown = list(self._leaves.items())[:_MAX_SHOWN_FIELDS]
        width = max(len(path) for path, _ in shown)
        for path, leaf in shown:
            lines.append(f"  {path:{width}}  {leaf.dtype} {leaf.shape[self._ndim :] or ''}".rstrip())
        if len(self._leaves) > _MAX_SHOWN_FIELDS:
            lines.append(f"  and {len(self._leaves) - _MAX_SHOWN_FIELDS} more")
        return "\n".join(lines)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc.signature or {"out", "where"} & set(options):
            raise UnsupportedError(
                f"{ufunc.__name__} works on structures only cell by cell, and without out= or where=; "
                "use apply(), or dask_h5dist.mapreduce.reduce()."
            )
        return self._call(partial(call_ufunc, ufunc, options), inputs)

    def _call(self, func: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        operands = []
        for value in inputs:
            if isinstance(value, Structured):
                operands.append(Operand(value._leaves, value._ndim, is_tree=True))
            elif np.isscalar(value):  # As an array, a Python number would widen the fields' types.
                operands.append(Operand(value, 0, is_tree=False))
            else:
                array = _tree.as_leaf(value, "An operand")
                operands.append(Operand(array, array.ndim, is_tree=False))
        results, ndim = call_leafwise(func, operands), max(operand.ndim for operand in operands)
        if isinstance(first := next(iter(results.values())), tuple):
            return tuple(self._of({p: r[n] for p, r in results.items()}, ndim) for n in range(len(first)))
        return self._of(results, ndim)

    def apply(self, func: Callable[..., Any], *others: Any, **options: Any) -> Self:
        """Call ``func(field, *others, **options)`` for each field. It must keep the structure's axes.

        Of another structure, `func` gets the field with the same path.

        Examples
        --------
        >>> s = h5d.structured.Structured({"x": np.arange(3), "y": -np.arange(3)})
        >>> s.apply(lambda field, keep: np.where(keep, field, 9), s.x > 0).y
        array([ 9, -1, -2])
        """
        result: Self = self._call(partial(func, **options), (self, *others))
        return result

    def astype(self, dtype: Any) -> Self:
        """Every field converted to one type.

        Examples
        --------
        >>> h5d.structured.Structured({"x": [1.5]}).astype("i2").x
        array([1], dtype=int16)
        """
        return self._of({p: leaf.astype(dtype) for p, leaf in self._leaves.items()}, self._ndim, self._attrs)

    def assign(self, fields: Mapping[str, Any]) -> Self:
        """A structure in which these fields are added or replaced. A group keeps its other fields.

        Examples
        --------
        >>> s = h5d.structured.Structured({"E": {"x": np.ones(2)}})
        >>> list(s.assign({"E/y": 2 * s.E.x}).leaves)
        ['E/x', 'E/y']
        """
        new = Structured(fields, ndim=self._ndim)
        leaves = self._leaves | new._leaves
        _tree.check_paths(list(leaves))
        kept = {owner: own for owner, own in self._attrs.items() if owner not in new._leaves}
        return self._of(leaves, self._ndim, kept | new._attrs)

    def compute_chunk_sizes(self) -> Self:
        """A structure of known shape, after a lazy mask. This computes every field once.

        Examples
        --------
        >>> s = h5d.structured.Structured({"x": da.arange(5, chunks=2)})
        >>> s[s.x > 1].compute_chunk_sizes().shape
        (3,)
        """
        if not is_unknown(self.shape):
            return self
        _tree.check_lengths_known(self._leaves.values(), "count blocks")
        # Dask's method changes the array that it is called on.
        leaves = {path: leaf.copy().compute_chunk_sizes() for path, leaf in self._leaves.items()}
        return self._of(leaves, self._ndim, self._attrs)

    def to_dict(self) -> dict[str, Any]:
        """The fields as nested dictionaries.

        Examples
        --------
        >>> h5d.structured.Structured({"E/x": [1, 2]}).to_dict()
        {'E': {'x': array([1, 2])}}
        """
        return _tree.nest(self._leaves)

    def to_records(self) -> "Array | da.Array":
        """One array of type `dtype`, which is lazy if a field is. ``np.asarray(s)`` computes it.

        Examples
        --------
        >>> h5d.structured.Structured({"id": da.arange(2), "E/x": da.ones(2)}).to_records().compute()
        array([(0, (1.,)), (1, (1.,))],
              dtype=[('id', '<i8'), ('E', [('x', '<f8')])])
        """
        return _convert.to_records(self._leaves, self._ndim, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("A structure cannot become a record array without a copy.")
        records: Any = self.to_records()
        return np.asarray(records.compute() if is_lazy(records) else records, dtype)

    def to_xarray(self, dims: str | Sequence[str] | None = None) -> "xarray.Dataset":
        """An ``xarray.Dataset`` with a variable for each field, named by its path, and as lazy.

        Examples
        --------
        >>> s = h5d.structured.Structured({"E/x": da.ones((2, 3))})
        >>> s.to_xarray(["y", "x"])["E/x"].dims
        ('y', 'x')
        """
        return _convert.to_dataset(self._leaves, self._ndim, self._attrs, dims)

    def _h5dist_table(self) -> Table:
        return _convert.to_table(self._leaves, self._ndim, self._attrs)

    def _lazy_leaves(self) -> list[Any]:
        return [leaf for leaf in self._leaves.values() if is_lazy(leaf)]

    def _builder(self) -> Callable[[Leaves], Self]:
        return partial(self._of, ndim=self._ndim, attrs=self._attrs)

    __dask_scheduler__ = staticmethod(dask.threaded.get)
    __dask_optimize__ = staticmethod(optimize_arrays)

    def __dask_graph__(self) -> Any:
        return _convert.merged_graph(self._lazy_leaves())

    def __dask_keys__(self) -> list[Any]:
        return [leaf.__dask_keys__() for leaf in self._lazy_leaves()]

    def __dask_layers__(self) -> tuple[str, ...]:
        return tuple(leaf.name for leaf in self._lazy_leaves())

    def __dask_tokenize__(self) -> Any:
        return tokenize(list(self._leaves.items()), self._ndim, self._attrs)

    def __dask_postcompute__(self) -> tuple[Any, tuple[()]]:
        return _convert.AfterCompute(self._leaves, self._builder()), ()

    def __dask_postpersist__(self) -> tuple[Any, tuple[Any, ...]]:
        return _convert.after_persist, (self._leaves, self._builder())
