"""The header: the record in each partition that says what it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from dask_h5dist._model.grid import Extent
from dask_h5dist._model.manifest import SKERCH, fields_from_json, fields_to_json
from dask_h5dist._model.names import Template
from dask_h5dist._model.schema import Schema

UNKNOWN_ROWS = -1  # In the header of a block that is not yet computed. Test it with `rows_known`.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Header:
    """Enough to detect a swap, and to rebuild a lost master. Its rows run along its set's dimension."""

    store: str
    template: Template
    schema: Schema  # Of its set.
    tag: str
    rows: int
    start: int | None  # None where the source's lengths were unknown.
    total: int | None  # The length of the rows when the partition was written.
    box: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # Its span on each split dimension.
    group: str = ""  # The path of the group that its set is in.
    alone: bool = True  # Whether its set was the store's only one, at the root.
    unknown: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_skerch(self) -> bool:
        return self.store == SKERCH

    @property
    def rows_known(self) -> bool:
        return self.rows != UNKNOWN_ROWS

    @property
    def extent(self) -> Extent:
        return Extent(self.start or 0, (self.start or 0) + self.rows, self.box)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of a variable's dataset in the partition."""
        return tuple(map(len, self.schema.variables[name].region(self.extent)))

    def to_json(self) -> dict[str, Any]:
        data = fields_to_json(self, template=self.template.text, schema=self.schema.to_json())
        # Version 0.1.0 still reads skerch's datasets after we have written to them.
        return (
            {key: data[key] for key in data if key not in ("box", "group", "alone")}
            if self.is_skerch
            else data
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        parsed = {"template": Template(data["template"]), "schema": Schema.from_json(data["schema"])}
        return cls(**fields_from_json(cls, data, **parsed))
