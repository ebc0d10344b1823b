PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --durations=15
# Packages are compiled as they are first imported, and every later process should reuse that.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-slow lint bench bench-shapes

quickstart: $(VENV)/.installed
	$(BIN)/agent-rl train --config=quickstart --workdir=runs/quickstart

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-integration
	$(PYTEST) -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Options go in ARGS, as in: make bench ARGS="--turns=10 --beside trl"
bench: $(VENV)/.installed
	@$(BIN)/python -m benchmarks.speed $(ARGS)

bench-shapes: $(VENV)/.installed
	@$(BIN)/python -m benchmarks.speed.shapes $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

# trl is there for its copies of real chat templates, so its own dependencies are left out.
$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) torch==2.13.0 --editable ".[dev]"
	$(INSTALL) --no-deps trl==1.20.0
	@touch $@ $(VENV)/.installed

$(VENV)/.installed-integration: $(VENV)/.installed-dev
	$(INSTALL) --editable ".[integration]"
	@touch $@
