PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LEARNING := build/bench/learning
ADAPTERS := build/adapters
GPU := build/gpu
PIP := bin/python -m pip install --quiet --disable-pip-version-check --no-compile
INSTALL := $(VENV)/$(PIP)
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --durations=15
# Packages are compiled as they are first imported, and every later process should reuse that.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-slow test-adapters test-gpu-compiler lint bench bench-shapes bench-learning bench-accelerator

quickstart: $(VENV)/.installed
	$(BIN)/agent-rl train --config=quickstart --workdir=runs/quickstart

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.installed-integration
	$(PYTEST) -m slow

test-adapters: $(ADAPTERS)/.installed
	$(ADAPTERS)/bin/pytest tests/envs/verifiers tests/envs/mcp_tools tests/envs/test_reasoning.py

# It needs Python 3.12, and no GPU: make test-gpu-compiler PYTHON=python3.12
test-gpu-compiler: $(GPU)/.installed
	$(GPU)/bin/pytest tests/sampling/test_kernels.py tests/sampling/test_benchmark.py tests/planning \
		-k "gpu_kernels or for_gpus or (each_kernel and hopper)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Options go in ARGS, as in: make bench ARGS="--turns=10 --beside trl"
bench: $(VENV)/.installed
	@$(BIN)/python -m benchmarks.speed $(ARGS)

bench-shapes: $(VENV)/.installed
	@$(BIN)/python -m benchmarks.speed.shapes $(ARGS)

# It installs the extra for the hardware that it finds, unless one is named: make bench-accelerator EXTRA=cuda13
EXTRA ?= $(shell if command -v nvidia-smi >/dev/null; then echo cuda; \
	elif grep -qsx 0x1ae0 /sys/bus/pci/devices/*/vendor && ls /dev/accel* /dev/vfio/[0-9]* 2>/dev/null | grep -q .; then echo tpu; fi)
bench-accelerator: $(VENV)/.installed
	$(if $(EXTRA),$(INSTALL) --editable ".[$(EXTRA)]")
	@$(BIN)/python -m benchmarks.accelerator $(ARGS)

bench-learning: $(LEARNING)/.installed
	@$(LEARNING)/bin/python -m benchmarks.learning $(ARGS)

# It has its own environment, since gem-llm in the tests' one demands another reasoning-gym.
$(LEARNING)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LEARNING)
	$(LEARNING)/$(PIP) torch==2.13.0 trl==1.20.0 reasoning-gym==0.1.25 matplotlib --editable .
	@touch $@

# verifiers pins mcp 2 and an older openai, which the tests' environment cannot hold. This one has no
# gem-llm either, so it tries the newer reasoning-gym.
$(ADAPTERS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(ADAPTERS)
	$(ADAPTERS)/$(PIP) pytest reasoning-gym==0.1.25 --editable ".[mcp,verifiers]"
	@touch $@

# Without a GPU, JAX would complain of its plugin in the tests' environment.
$(GPU)/.installed: pyproject.toml
	$(PYTHON) -m venv $(GPU)
	$(GPU)/$(PIP) pytest --editable ".[plan-gpu]"
	@touch $@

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
