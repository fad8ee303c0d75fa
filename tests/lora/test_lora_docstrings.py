"""Every public function and class of `jlogp.lora` has an example in its docstring, and the example runs."""

import doctest

import pytest

from jlogp import lora
from jlogp.lora import linen

pytestmark = pytest.mark.quick_compile

PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in (lora, linen) for name in module.__all__}


@pytest.mark.parametrize("name", [name for name, public in PUBLIC.items() if callable(public)])
def test_the_docstrings_example_runs(name):
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}):
        runner.run(example)
    assert runner.tries and not runner.failures
