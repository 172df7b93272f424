# Each target installs what it needs into .venv. ARGS is passed on, as in `make bench ARGS="--workloads minilm"`.

PYTHON ?= python3
TORCH ?= torch==2.13.0
# The oldest torch is tested with the oldest transformers, and the others with the newest.
TESTED_TORCHES := 2.11.0 2.12.1 2.13.0 2.14.1
OLDEST_TRANSFORMERS := transformers==5.17.0
VENV := .venv
WHEELS := build/wheels
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
WHAT ?= compare

.PHONY: help demo test test-slow test-torches lint format bench conformance architectures fuzz fuzz-python gpu gpu-wheels tools

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.has-lampwork ## Compile a small transformer and compare it with eager
	$(BIN)/lampwork demo $(ARGS)

test: $(VENV)/.has-extra-test tools ## Run the tests
	$(PYTEST) $(ARGS)

test-slow: $(VENV)/.has-extra-test tools ## Run the tests that `make test` leaves out
	$(PYTEST) -m slow $(ARGS)

test-torches: ## Run the tests on each declared version of torch
	pin=$(OLDEST_TRANSFORMERS); for version in $(TESTED_TORCHES); do \
		$(MAKE) test VENV=.venv-$$version TORCH=torch==$$version PINS=$$pin || exit; pin=; \
	done

lint: $(VENV)/.has-extra-dev ## Check style, types and the layers
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports --no-logo

format: $(VENV)/.has-extra-dev ## Fix what ruff can fix
	$(BIN)/ruff check --fix-only . && $(BIN)/ruff format .

bench: $(VENV)/.has-extra-peers ## Run one benchmark, as in `make bench WHAT=attention`; docs/benchmarks.md lists them
	$(BIN)/python -m benchmarks.$(WHAT) $(ARGS)

conformance: $(VENV)/.has-extra-test ## Run torch's operator samples, and write docs/internals/operators.md
	$(BIN)/python -m tests.lowering.conformance.sweep $(ARGS)

# timm needs torchvision, whose wheels suit only PyPI's own build of torch. So this has an environment of its own.
architectures: ## Compile and export a tiny model of each of many architectures, and write docs/architectures.md
	$(MAKE) VENV=.venv-vision TORCH=torch .venv-vision/.has-extra-vision
	.venv-vision/bin/python -m benchmarks.architectures $(ARGS)

# The sanitizer must be loaded before Python, and the C++ library with it, or torch's exceptions would abort.
fuzz: $(VENV)/.has-extra-test ## Run random tensor programs, with the C under AddressSanitizer and UBSan (needs gcc)
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 LAMPWORK_CC=gcc LAMPWORK_CACHE=0 \
	$(BIN)/python -m tests.compiler.fuzz.sweep --sanitize $(ARGS)

fuzz-python: $(VENV)/.has-extra-test ## Run random Python around the operators, with changes and restarts between calls
	$(BIN)/python -m tests.compiler.fuzz.python_sweep $(ARGS)

# A GPU machine often has its own torch and no network, so this uses PYTHON as it is, with the wheels put before it.
gpu: ## Run the CUDA tests and benchmarks within ten minutes, and write build/benchmarks/gpu.md
	[ ! -d $(WHEELS) ] || $(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu $(WHEELS)/*.whl
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/gpu $(PYTHON) -m benchmarks.gpu $(ARGS)

# Lampwork's own wheel only brings its entry points. The code that runs is in src.
gpu-wheels: ## Gather the pure-Python wheels that `make gpu` needs on a machine without a network
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) \
		. diffusers expecttest importlib_metadata platformdirs 'typer>=0.29'

# Each program that the tests run, with the Debian packages that bring it. Generated code must build under gcc and
# clang, Inductor needs g++, the HTML report is opened in chromium, and NEON runs under qemu.
TOOLS := gcc:gcc,libc6-dev g++:g++ clang:clang redis-server:redis-server chromium:chromium \
	aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu,libc6-dev-arm64-cross qemu-aarch64:qemu-user

tools:
	@missing=$$(for tool in $(TOOLS); do command -v $${tool%:*} >/dev/null || echo $${tool#*:}; done | tr ',\n' '  '); \
	[ -n "$$missing" ] || exit 0; \
	if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $$missing; \
	else \
		echo "Some tests need programs that are missing. On Debian: sudo apt install $$missing" >&2; \
	fi

# torch goes in first and by version, or pip would take the newest release. One that is there already is kept.
$(VENV)/.has-torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(PIP) '$(TORCH)'
	@touch $@

$(VENV)/.has-lampwork: pyproject.toml | $(VENV)/.has-torch
	$(PIP) --editable .
	@touch $@

$(VENV)/.has-extra-%: pyproject.toml | $(VENV)/.has-torch
	$(PIP) --editable '.[$*]' $(PINS)
	@touch $@ $(VENV)/.has-lampwork
