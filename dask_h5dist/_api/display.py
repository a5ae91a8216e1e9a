"""How a store shows itself in a terminal and in a notebook."""

from html import escape
from typing import Any

from dask_h5dist._api.records import Status

_COLOURS = {"done": "#2a9d8f", "pending": "#c8ccd0", "damaged": "#d1342f"}
_MAX_CELLS = 600
_MAX_ITEMS = 20


def _summary(store: Any) -> str:
    return f"{len(store)} rows along {store.dim!r} in {len(store.partitions)} partitions, {store.compression}"


def text_view(store: Any) -> str:
    group, merged = f", group {store.group!r}" if store.group else "", ", merged" if store.merged else ""
    lines = [f"<Store {str(store.path)!r}{group}: {_summary(store)}{merged}>"]
    lines += [f"  {name}: {variable.dtype} {variable.shape}" for name, variable in store.variables.items()]
    lines += [f"  {path}/" for path in store.groups]
    return "\n".join(lines)


def _row(*cells: object) -> str:
    text = (escape(f"{cell!s:.200}") for cell in cells)
    return (
        "<tr>"
        + "".join(f'<td style="text-align:left;padding:1px 14px 1px 0">{cell}</td>' for cell in text)
        + "</tr>"
    )


def _square(state: str, title: str = "") -> str:
    style = f"display:inline-block;width:12px;height:12px;margin:1px;background:{_COLOURS[state]}"
    return f'<span title="{escape(title)}" style="{style}"></span>'


def _partition_map(store: Any, status: Status) -> str:
    """A square per partition; in a large store per group of them, in the colour of its worst."""
    states = {part.index: state for state in _COLOURS for part in getattr(status, state)}
    partitions, order = store.partitions, list(_COLOURS)
    step = max(1, -(-len(partitions) // _MAX_CELLS))
    squares = []
    for first in range(0, len(partitions), step):
        group = partitions[first : first + step]
        state = max((states.get(part.index, "pending") for part in group), key=order.index)
        squares.append(
            _square(state, f"{group[0].path.name}: rows {group[0].start}:{group[-1].stop}, {state}")
        )
    legend = " ".join(f"{_square(state)} {len(getattr(status, state))} {state}" for state in _COLOURS)
    return (
        f'<div style="max-width:700px;line-height:0;margin:6px 0">{"".join(squares)}</div><div>{legend}</div>'
    )


def html_view(store: Any) -> str:
    status = store.status()
    rows = [_row(name, v.dtype, v.shape, ", ".join(v.dims)) for name, v in store.variables.items()]
    rows += [_row(f"{path}/", "group") for path in store.groups[:_MAX_ITEMS]]
    notes = [
        _row(f"flag {flag}", f"{n:,} row{'s' * (n != 1)}")
        for flag, n in list(status.flags.items())[:_MAX_ITEMS]
    ]
    notes += [_row(name, value) for name, value in list(store.attrs.items())[:_MAX_ITEMS]]
    return (
        f'<div style="font-family:sans-serif"><b>Store</b> <code>{escape(str(store.path))}</code>'
        f"<div>{escape(_summary(store))}</div><table>{''.join(rows)}</table>"
        f"{_partition_map(store, status)}<table>{''.join(notes)}</table></div>"
    )
