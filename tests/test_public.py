"""Every public name is a promise.

`public.txt` lists today's, so that an addition is deliberate. `format_1/released.txt` lists those of version
0.1.0 and is never edited: whatever it allowed a program to write must still be valid.
"""

import ast
from pathlib import Path

import pytest

import dask_h5dist
from tests.surface import MODULES, surface

HERE = Path(__file__).parent


def name_of(line):
    return " ".join(line.split()[:2]) if line.startswith("h5dist ") else line.partition("(")[0]


def parameters(line):
    """The kind, position and default of each parameter, by name. Keyword-only ones have no position."""
    args = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0].args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    found = {}
    for position, (arg, default) in enumerate(zip(positional, defaults, strict=True)):
        kind = "positional only" if arg in args.posonlyargs else "positional or keyword"
        found[arg.arg] = (kind, position, default and ast.unparse(default))
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        found[arg.arg] = ("keyword only", None, default and ast.unparse(default))
    if args.vararg:
        found["*"] = ("variable", len(positional), "()")
    if args.kwarg:
        found["**"] = ("variable", None, "{}")
    return found


def accepts_old_calls(old, new):
    old, new = parameters(old), parameters(new)
    for name, (kind, position, default) in old.items():
        if name not in new or new[name][:2] != (kind, position):
            return False
        if default is not None and new[name][2] != default:
            return False
    return all(default is not None for name, (_, _, default) in new.items() if name not in old)


def accepts_old_commands(old, new):
    before, after = ([word for word in line.split() if word.isupper()] for line in (old, new))
    return after[: len(before)] == before and set(old.split()) <= set(new.split())


def is_compatible(old, new):
    if old.startswith("h5dist "):
        return accepts_old_commands(old, new)
    return accepts_old_calls(old, new) if "(" in old and "(" in new else old == new


def broken(released, current):
    """The released lines that no current line honours."""
    lines = {name_of(line): line for line in current}
    return [
        old for old in released if name_of(old) not in lines or not is_compatible(old, lines[name_of(old)])
    ]


def test_public_names_are_those_listed():
    assert sorted(surface()) == sorted((HERE / "public.txt").read_text().splitlines())


def test_nothing_released_is_gone():
    assert broken((HERE / "format_1" / "released.txt").read_text().splitlines(), surface()) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a)", "g(a)"),
        ("f(a)", "f"),
        ("f", "f(self)"),
        ("f(a, b=1)", "f(a)"),
        ("f(a, b)", "f(b, a)"),
        ("f(a, b=1)", "f(a, c=0, b=1)"),
        ("f(a, b=1)", "f(a, *, b=1)"),
        ("f(a)", "f(a, /)"),
        ("f(a=1)", "f(a=True)"),
        ("f(a=None)", "f(a)"),
        ("f(a)", "f(a, *, b)"),
        ("f(a, *rest)", "f(a, b=1, *rest)"),
        ("f(a, **options)", "f(a)"),
        ("E derives from OSError", "E derives from ValueError"),
        ("h5dist merge PATH --overwrite", "h5dist merge PATH --force"),
        ("h5dist merge PATH OUT", "h5dist merge OUT PATH"),
        ("h5dist merge PATH", "h5dist join PATH"),
    ],
)
def test_a_break_is_noticed(old, new):
    assert broken([old], [new]) == [old]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("f(a)", "f(a, b=None, *, c=1, **options)"),
        ("f(a)", "f(a=None)"),
        ("f(*, a=1, b=2)", "f(*, b=2, c=3, a=1)"),
        ("h5dist merge PATH --overwrite", "h5dist merge PATH --plain --overwrite"),
    ],
)
def test_growth_is_no_break(old, new):
    assert broken([old], [new]) == []


def test_no_other_module_looks_public():
    package = Path(dask_h5dist.__file__).parent
    modules = (path.relative_to(package).with_suffix("").parts for path in package.rglob("*.py"))
    names = {".".join(part for part in ("", *parts) if part != "__init__") for parts in modules}
    assert {name for name in names if "._" not in name} == set(MODULES)
