"""Terminal output: escaped text, tables, and one-line errors."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

import dask_h5dist as h5d

_TYPED = "h5dist.arguments"


def printable(text: object) -> str:
    """One line without control characters: names and flags come from files that anybody may have written."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def say(*lines: object, err: bool = False) -> None:
    for line in lines:
        click.echo(printable(line), err=err)


def table_lines(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """Lines with their columns aligned."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def extent(store: "h5d.Store") -> str:
    groups = f", and {counted(len(store.groups), 'group')}" if store.groups else ""
    return f"{counted(len(store), 'row')} in {counted(len(store.partitions), 'partition')}{groups}"


def summary(store: "h5d.Store") -> str:
    return f"{store.path}, {extent(store)}"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _with_flags(message: str, command: click.Command | None, typed: Sequence[str]) -> str:
    """Spell the keywords that a message names, such as `overwrite=True`, as the command's options.

    What the user has `typed`, such as a path or a tag, is quoted as it is.
    """
    if command is None:
        return message
    for option in command.params:
        if isinstance(option, click.Option) and not any(f" {option.name}=" in text for text in typed):
            flag = max(option.opts, key=len)
            message = re.sub(rf"(?<= ){option.name}=True\b", flag, message)
            message = re.sub(rf"(?<=[^,] ){option.name}=(?:'([\w-]+)'|(-?[0-9]+))", rf"{flag} \1\2", message)
    return message


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}", err=True)


class Commands(click.Group):
    """A group whose commands fail with one line and no traceback, however they were started."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_TYPED] = tuple(args)
        with self._in_one_line(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with self._in_one_line(ctx), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return super().invoke(ctx)

    @contextmanager
    def _in_one_line(self, ctx: click.Context) -> Iterator[None]:
        try:
            yield
        except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
            raise
        except click.UsageError as error:
            message = re.sub(r"\n\t", " ", error.format_message())
            hint = f"See `{(error.ctx or ctx).command_path} --help`."
            say(f"Error: {message.removesuffix('.')}{'' if message.endswith('?') else '.'} {hint}", err=True)
            ctx.exit(error.exit_code)
        except click.ClickException as error:
            say(f"Error: {error.format_message()}", err=True)
            ctx.exit(error.exit_code)
        except (h5d.H5DistError, OSError, MemoryError) as error:
            command = self.commands.get(ctx.invoked_subcommand or "")
            message = _with_flags(str(error) or type(error).__name__, command, ctx.meta[_TYPED])
            say(f"Error: {message}", err=True)
            ctx.exit(1)
