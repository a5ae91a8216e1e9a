"""The options of `store`, checked and in one record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._model.encoding import parse_encodings
from dask_h5dist._model.nesting import shown
from dask_h5dist.errors import ArgumentError, UnsupportedError

_MODES = ("w-", "w", "a", "a-", "r+", "resume", "append")
KEEP = "keep"


def _resolved_mode(mode: Any, append_dim: Any, region: Any) -> str:
    """As in xarray, `append_dim` and `region` bring their own default."""
    if mode is not None and mode not in _MODES:
        raise ArgumentError(f"mode={mode!r}; expected one of {_MODES}.")
    if mode in (None, "w-"):
        return "a" if append_dim is not None else "w-" if region is None else "r+"
    if append_dim is not None and mode not in ("a", "a-"):
        raise ArgumentError(
            f"mode={mode!r}: you cannot set append_dim unless mode='a', mode='a-' or mode=None."
        )
    if region is not None and mode not in ("a", "a-", "r+"):
        raise ArgumentError(
            f"mode={mode!r}: you cannot set region unless mode='a', mode='a-', mode='r+' or mode=None."
        )
    return str(mode)


def _check_region(region: Any) -> None:
    if region is None or (isinstance(region, str) and region == "auto"):
        return
    if not isinstance(region, Mapping):
        raise UnsupportedError(
            f"region={shown(region)}; it must be a dict of slices by dimension, or 'auto'."
        )
    for dim, key in region.items():
        if not isinstance(key, slice) and not (isinstance(key, str) and key == "auto"):
            raise UnsupportedError(
                f"region has {shown(key)} for {dim!r}; its values must be slice objects or 'auto'."
            )
        if isinstance(key, slice) and key.step not in (None, 1):
            raise ArgumentError(f"region has {key} for {dim!r}; the step on all slices must be 1 or None.")


def _parsed_encoding(encoding: Any) -> Any:
    if encoding is None or (isinstance(encoding, str) and encoding == KEEP):
        return encoding
    return parse_encodings(encoding, f"{KEEP!r}, or a mapping")


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class StoreOptions:
    mode: str = "w-"
    ids: Any = None
    dim: str | None = None
    attrs: Mapping[str, Any] | None = None
    flags: Any = None
    partition_size: Any = None
    compression: str | None = "gzip"
    chunks: Any = None
    append_dim: str | None = None
    region: Any = None
    encoding: Any = None
    unlimited_dims: Any = None
    compute: bool = True
    progress: bool | None = None
    scheduler: Any = None
    overwrites: bool = False  # Whether mode "a" is to fill the variables of a template.

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the options out of a public function's `locals()`."""
        given = {name: arguments[name] for name in cls.__dataclass_fields__ if name in arguments}
        if not isinstance(given["append_dim"], str | None):
            raise ArgumentError(f"append_dim={shown(given['append_dim'])}; expected the name of a dimension.")
        given["mode"] = _resolved_mode(given["mode"], given["append_dim"], given["region"])
        _check_region(given["region"])
        given["encoding"] = _parsed_encoding(given["encoding"])
        parse_compression(given["compression"])
        return cls(**given)

    @property
    def edits(self) -> bool:
        """Whether only the values of stored variables are to change."""
        return self.region is not None or self.mode == "r+" or self.overwrites

    @property
    def explicit_encodings(self) -> Mapping[Any, Mapping[str, Any]]:
        return self.encoding if isinstance(self.encoding, Mapping) else {}

    @property
    def layout(self) -> dict[str, Any]:
        """Options of `start_table`."""
        return {"partition_size": self.partition_size, "compression": self.compression, "chunks": self.chunks}
