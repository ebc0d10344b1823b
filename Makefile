PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests compare with transformers, which needs torch. The library does not.
TORCH ?= torch==2.13.0

.PHONY: quickstart test test-all lint

quickstart: $(VENV)/.installed
	$(BIN)/agent-rl train --config=quickstart --workdir=runs/quickstart

test: $(VENV)/.installed-dev
	$(BIN)/pytest -m "not slow" $(PYTEST_FLAGS)

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest $(PYTEST_FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "agent_rl needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

# trl is there for its copies of real chat templates, so its own dependencies are left out.
$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "$(TORCH)" --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps trl==1.20.0
	touch $@ $(VENV)/.installed
