"""Runs the Python samples of the README and docs/, and the examples in docstrings."""

import doctest
import importlib
import pkgutil
import re
import textwrap
from typing import get_args

import numpy as np
import pytest

import halftile as ht
from calls import make_call
from halftile import _types
from processes import ROOT

OPENING = re.compile(r"(?:```+|~~~+) *py", re.IGNORECASE)
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["halftile", *(found.name for found in pkgutil.walk_packages(ht.__path__, "halftile."))]
DOCSTRINGS = {
    found.name: found
    for module in map(importlib.import_module, MODULES)
    for found in doctest.DocTestFinder().find(module, extraglobs={"np": np, "ht": ht})
    if found.examples
}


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


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_docstring(name):
    results = doctest.DocTestRunner(verbose=False).run(DOCSTRINGS[name])
    assert (results.failed, results.attempted) == (0, len(DOCSTRINGS[name].examples))


def test_every_public_name_has_an_example():
    assert {f"{getattr(ht, name).__module__}.{name}" for name in ht.__all__} <= DOCSTRINGS.keys()


@pytest.mark.parametrize(
    ("operation", "option", "annotation"),
    [
        ("reduce", "activation", get_args(_types.Activation)[0]),
        ("linear", "math", _types.Math),
        ("reduce", "layout", _types.Layout),
    ],
)
def test_the_manual_the_error_and_the_annotation_list_the_same_values(
    operation, option, annotation
):
    with pytest.raises(ValueError, match=f"{option} must be") as refusal:
        make_call(operation)(**{option: "?"})
    row = re.search(rf"^\| `{option}` .*", (ROOT / "docs/python.md").read_text(), re.MULTILINE)[0]
    for text in str(refusal.value), row:
        assert set(re.findall(r"""['"](\w+)['"]""", text)) == set(get_args(annotation))
