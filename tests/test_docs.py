"""The manual's `python` blocks and the docstrings' examples run, and `help()` explains every public name."""

import doctest
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

import jlogp
from jlogp import constrained, reference, rl, training

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)([^)#\s]+)[^)]*\)")
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (jlogp, constrained, reference, rl, training)
    for name in package.__all__
}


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


def sections(public):
    """The text under each heading of a Google-style docstring."""
    _, *parts = re.split(r"^(\w+):\n", inspect.cleandoc(public.__doc__ or ""), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def entries(section):
    return re.findall(r"^ {4}\**(\w+): \S", section, re.MULTILINE)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_arguments_result_and_errors(name):
    public, found = PUBLIC[name], sections(PUBLIC[name])
    assert ">>>" in found.get("Examples", "")
    if inspect.isfunction(public):
        signature = inspect.signature(inspect.unwrap(public))
        assert entries(found["Args"]) == list(signature.parameters)
        assert "Returns" in found or signature.return_annotation in (None, "None")
        assert "Raises" in found
    elif issubclass(public, tuple | dict):
        assert entries(found["Attributes"]) == list(public.__annotations__)


@pytest.mark.quick_compile
@pytest.mark.parametrize("name", ["jlogp", *PUBLIC])
def test_docstring_examples_run_with_only_their_own_imports(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(PUBLIC.get(name, jlogp), name, globs={}):
        runner.run(example)
    assert not runner.failures


@pytest.mark.parametrize("name", [name for name, public in PUBLIC.items() if "**options:" in (public.__doc__ or "")])
def test_help_lists_every_option_by_name(name):
    assert jlogp.Options.__annotations__.keys() <= inspect.signature(PUBLIC[name]).parameters.keys()
