"""Runs the Python samples of the README and docs/, and the examples in docstrings."""

import doctest
import importlib
import pkgutil
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest

import halftile as ht

ROOT = Path(__file__).parents[2]
OPENING = re.compile(r"(?:```+|~~~+) *py", re.IGNORECASE)
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["halftile", *(found.name for found in pkgutil.walk_packages(ht.__path__, "halftile."))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if OPENING.search(page.read_text())], ids=lambda p: p.name
)
def test_samples(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace."""
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == len(OPENING.findall(text)), "fence every Python block with ```python"
    for block in blocks:
        lines_before = "\n" * text.count("\n", 0, block.start(2))
        exec(compile(lines_before + textwrap.dedent(block[2]), page, "exec"), namespace)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    results = doctest.testmod(importlib.import_module(name), extraglobs={"np": np, "ht": ht})
    assert results.failed == 0


@pytest.mark.parametrize("name", ht.__all__)
def test_every_public_name_has_an_example(name):
    found = doctest.DocTestFinder().find(importlib.import_module(getattr(ht, name).__module__))
    assert any(test.examples for test in found if test.name.endswith(f".{name}"))
