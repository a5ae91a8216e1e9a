"""The `python` blocks of each page run in order, in an empty folder. Those marked `py` do not."""

import re
import sys
import types
from pathlib import Path

import pytest

from dask_h5dist._objects import strategies

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    text, module = page.read_text(), types.ModuleType(f"examples_{page.stem.replace('-', '_')}")
    if "import torch" in text or "from torch" in text:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(strategies, "_custom", strategies._custom.copy())  # A page may register its own.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # So that a failure shows the page's line.
        exec(compile(padding + block[1], page, "exec"), vars(module))
