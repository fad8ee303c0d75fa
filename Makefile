# PYTHON picks the interpreter; each version gets an environment of its own.
PYTHON ?= python3
# Further requirements for the install, such as PIN=jax==0.10.2.
PIN ?=
VENV ?= .venv-$(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_python_version())")
BIN := $(VENV)/bin
PYTEST := -m pytest -n 2 --dist worksteal
# These tests run whole programs: the examples, the benchmarks, the manual's code, and programs drawn at random.
SLOW_TESTS := tests/examples tests/benchmarks tests/lora/test_lora_scripts.py tests/test_docs.py \
	tests/programs/test_random_programs.py
# These tests run without Flax, and cover the code that is most likely to break on a new jax.
CORE_TESTS := tests/api tests/logits tests/mesh tests/sweep tests/backends/test_lowering.py \
	tests/constrained/test_end_tokens.py tests/constrained/test_weights.py \
	tests/test_install.py tests/test_rl.py tests/test_training.py

.PHONY: demo test test-slow test-core test-trainers lint format docs bench

demo: $(VENV)/.with-core
	$(BIN)/python examples/quickstart.py

test: lint
	$(BIN)/python $(PYTEST) $(addprefix --ignore=,$(SLOW_TESTS)) $(ARGS)

test-slow: $(VENV)/.with-dev
	$(BIN)/python $(PYTEST) $(SLOW_TESTS) $(ARGS)

# Flax holds jax back, so the newest jax needs an environment without it.
test-core:
	$(MAKE) VENV=.venv-core .venv-core/.with-test
	.venv-core/bin/python $(PYTEST) $(CORE_TESTS) $(ARGS)

# Tunix brings many packages and bounds of its own, so these tests have an environment to themselves.
test-trainers:
	@$(PYTHON) -c "import sys; sys.exit('Tunix needs Python 3.12 or later: pass PYTHON=python3.12.' * (sys.version_info < (3, 12)) or 0)"
	$(MAKE) VENV=.venv-trainers .venv-trainers/.with-trainers
	.venv-trainers/bin/python $(PYTEST) tests/trainers $(ARGS)

lint: $(VENV)/.with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: $(VENV)/.with-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: $(VENV)/.with-docs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs $(or $(ARGS),build)

bench: $(VENV)/.with-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".$(if $(filter core,$*),,[$*])" $(PIN)
	touch $@
