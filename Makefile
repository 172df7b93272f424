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

.PHONY: test-slow test-torches test-install bench-overhead bench-shapes bench-decode profile tools test-neon test-avx512 bench-threads help demo test test-attention gpu gpu-wheels lint format bench bench-generate bench-attention bench-serving bench-packages bench-offload models scaling conformance fuzz fuzz-python

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.has-lampwork ## Compile a small transformer and compare it with eager
	$(BIN)/lampwork demo $(ARGS)

test: $(VENV)/.has-extra-test tools ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-slow: $(VENV)/.has-extra-test tools ## Run the tests that `make test` leaves out
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

test-torches: ## Run the tests on each declared version of torch
	pin=$(OLDEST_TRANSFORMERS); for version in $(TESTED_TORCHES); do \
		$(MAKE) test VENV=.venv-$$version TORCH=torch==$$version PINS=$$pin || exit; pin=; \
	done

test-install: $(VENV)/.has-extra-test ## Install a wheel and a git URL into clean environments, and run the demo
	$(BIN)/pytest -m slow tests/tools/test_distribution.py $(ARGS)

test-attention: $(VENV)/.has-extra-test ## Run every test of attention, the slow ones too (needs g++ for Inductor)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m '' tests/attention $(ARGS)

test-neon: $(VENV)/.has-extra-test tools ## Run the kernel tests on NEON under qemu, built by gcc and by clang
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m '' -k neon tests/kernels $(ARGS)

test-avx512: $(VENV)/.has-extra-test tools ## Build for AVX-512 on any x86 CPU, and run the kernel tests at its sizes
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m '' -k 'avx512 or widest or stand_in' tests/kernels $(ARGS)

# A GPU machine often has its own torch and no network, so this uses PYTHON as it is, with the wheels put before it.
gpu: ## Run the CUDA tests and benchmarks within ten minutes, and write build/benchmarks/gpu.md
	[ ! -d $(WHEELS) ] || $(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu $(WHEELS)/*.whl
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/gpu $(PYTHON) -m benchmarks.gpu $(ARGS)

# Lampwork's own wheel only brings its entry points. The code that runs is in src.
gpu-wheels: ## Gather the pure-Python wheels that `make gpu` needs on a machine without a network
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) \
		. diffusers expecttest importlib_metadata platformdirs 'typer>=0.29'

lint: $(VENV)/.has-extra-dev ## Check style, types and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-extra-dev ## Fix what ruff can fix
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.has-extra-peers ## Measure six models beside eager, Inductor, ONNX Runtime and OpenVINO (needs g++)
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-attention: $(VENV)/.has-extra-bench ## Measure attention beside torch's
	$(BIN)/python -m benchmarks.attention $(ARGS)

bench-serving: $(VENV)/.has-extra-bench ## Measure a replayed call beside Inductor's
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-generate: $(VENV)/.has-extra-bench ## Measure text generation beside eager
	$(BIN)/python -m benchmarks.generate $(ARGS)

bench-decode: $(VENV)/.has-extra-peers ## Measure a plain decoding loop, and int8
	$(BIN)/python -m benchmarks.decode $(ARGS)

profile: $(VENV)/.has-extra-bench ## Time each kernel of the six models against the machine's ceilings
	$(BIN)/python -m benchmarks.profile $(ARGS)

bench-overhead: $(VENV)/.has-extra-bench ## Measure what a call costs beside its kernels
	$(BIN)/python -m benchmarks.overhead $(ARGS)

bench-shapes: $(VENV)/.has-extra-test ## Sweep matmul and convolution over the shapes of real models, beside torch
	$(BIN)/python -m benchmarks.shapes $(ARGS)

bench-packages: $(VENV)/.has-extra-bench ## Measure packages beside AOTInductor (needs g++)
	$(BIN)/python -m benchmarks.packages $(ARGS)

bench-offload: $(VENV)/.has-extra-bench ## Measure a 2 GB model on disk beside diffusers' offload (needs 12 GB of memory)
	$(BIN)/python -m benchmarks.offload $(ARGS)

bench-threads: $(VENV)/.has-extra-bench ## Measure 1 to 64 threads, and two processes at once
	$(BIN)/python -m benchmarks.threads $(ARGS)

models: $(VENV)/.has-extra-bench ## Check a wider set of models against eager
	$(BIN)/python -m benchmarks.models $(ARGS)

scaling: $(VENV)/.has-extra-bench ## Measure how compile time and memory grow with a model
	$(BIN)/python -m benchmarks.scaling $(ARGS)

conformance: $(VENV)/.has-extra-test ## Run torch's operator samples, and write docs/operators.md
	$(BIN)/python -m tests.conformance.sweep $(ARGS)

# The sanitizer must be loaded before Python, and the C++ library with it, or torch's exceptions would abort.
fuzz: $(VENV)/.has-extra-test ## Run random programs, with the C under AddressSanitizer and UBSan (needs gcc)
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 LAMPWORK_CC=gcc LAMPWORK_CACHE=0 \
	$(BIN)/python -m tests.fuzz.sweep --sanitize $(ARGS)

fuzz-python: $(VENV)/.has-extra-test ## Run random Python around the operators, with changes and restarts between calls
	$(BIN)/python -m tests.fuzz.python_sweep $(ARGS)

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
