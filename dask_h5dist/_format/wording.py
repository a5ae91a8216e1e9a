"""Parts of messages."""

from typing import Any


def some(items: Any, most: int = 20) -> str:
    """The first items of a sequence, and how many more it has."""
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")
