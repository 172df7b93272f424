# Each target installs what it needs into .venv. ARGS is passed on, as in `make bench ARGS="--workloads minilm"`.

PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet

.PHONY: help demo test lint format bench models

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-8s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.has-lampwork ## Compile a small transformer and compare it with eager
	$(BIN)/lampwork demo $(ARGS)

test: $(VENV)/.has-extra-test ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.has-extra-dev ## Check style, types and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-extra-dev ## Fix what ruff can fix
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.has-extra-bench ## Measure six models beside eager and Inductor (needs g++ for Inductor)
	$(BIN)/python -m benchmarks.compare $(ARGS)

models: $(VENV)/.has-extra-bench ## Check a wider set of models against eager
	$(BIN)/python -m benchmarks.models $(ARGS)

# torch goes in first and by version, or pip would take the newest release. One that is there already is kept.
$(VENV)/.has-torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(PIP) '$(TORCH)'
	@touch $@

$(VENV)/.has-lampwork: pyproject.toml | $(VENV)/.has-torch
	$(PIP) --editable .
	@touch $@

$(VENV)/.has-extra-%: pyproject.toml | $(VENV)/.has-torch
	$(PIP) --editable '.[$*]'
	@touch $@ $(VENV)/.has-lampwork
