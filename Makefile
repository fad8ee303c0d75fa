# PYTHON picks the interpreter; each version gets an environment of its own.
PYTHON ?= python3
# Further requirements for the install, such as PIN=jax==0.10.2.
PIN ?=
VENV ?= .venv-$(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_python_version())")
BIN := $(VENV)/bin

.PHONY: demo test test-trainers lint format bench

demo: $(VENV)/.with-core
	$(BIN)/python examples/quickstart.py

test: lint
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# Tunix brings many packages and bounds of its own, so these tests have an environment to themselves.
test-trainers:
	@$(PYTHON) -c "import sys; sys.exit('Tunix needs Python 3.12 or later: pass PYTHON=python3.12.' * (sys.version_info < (3, 12)) or 0)"
	$(MAKE) VENV=.venv-trainers .venv-trainers/.with-trainers
	.venv-trainers/bin/python -m pytest -n 2 --dist worksteal tests/trainers $(ARGS)

lint: $(VENV)/.with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(VENV)/.with-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: $(VENV)/.with-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".$(if $(filter core,$*),,[$*])" $(PIN)
	touch $@
