PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
LOCK := requirements-dev.lock
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick lint benchmarks lock

demo: $(VENV)/.base  ## Encode, model and compare the samples, and write a report
	$(BIN)/formlets demo

test: $(VENV)/.dev  ## Run all tests, and report their coverage
	$(PYTEST) --cov

quick: $(VENV)/.dev  ## Run the tests that are not marked slow
	$(PYTEST) -m "not slow"

lint: $(VENV)/.dev  ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: $(VENV)/.dev  ## Time every feature; docs/benchmarks.md lists the other scripts
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable '.[benchmarks]'
	$(BIN)/python benchmarks/features.py

lock: | $(BIN)/python  ## Upgrade the development environment, and pin its versions
	$(BIN)/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip > $(LOCK)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(LOCK) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) --editable '.[dev]'
	touch $@
