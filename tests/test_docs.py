"""Every `python` block of the manual runs, top to bottom, in one namespace for each page."""

import doctest
import re
import sys
import types
from pathlib import Path

import pytest

import jlogp
from jlogp import constrained, rl

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]+)[^)]*\)")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, module = page.read_text("utf-8"), types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look their module up
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback gives the page's line number
        exec(compile(padding + block[1], page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert [target for target in LINK.findall(prose) if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", [jlogp, constrained, rl], ids=lambda package: package.__name__)
def test_docstring_examples_run(package):
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for name in package.__all__:
        for example in finder.find(
            public := getattr(package, name), name, globs=vars(sys.modules[public.__module__]).copy()
        ):
            runner.run(example)
    assert runner.tries and not runner.failures
