"""What `Store.attrs` returns."""

from typing import Any, Self

from dask_h5dist._model.warn import warn


def _warn() -> None:
    warn(
        "Store.attrs is a copy, so this change is not stored. Store it with update_attrs(), or edit "
        "attrs.copy()."
    )


class AttrsCopy(dict[str, Any]):
    """A dict that warns when it is changed. Its copies and pickles are plain dicts."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __setitem__(self, key: str, value: Any) -> None:
        _warn()
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        _warn()
        super().__delitem__(key)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        _warn()
        return super().__ior__(other)

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        _warn()
        super().update(*args, **kwargs)

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            _warn()
        return super().setdefault(key, default)

    def pop(self, key: str, /, *default: Any) -> Any:
        if key in self:
            _warn()
        return super().pop(key, *default)

    def popitem(self) -> tuple[str, Any]:
        _warn()
        return super().popitem()

    def clear(self) -> None:
        _warn()
        super().clear()
