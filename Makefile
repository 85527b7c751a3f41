# Every target does its own set-up, in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
BIN := $(VENV)/bin
PIP_OPTIONS := --quiet --constraint requirements/constraints.txt
INSTALL := $(BIN)/uv pip install $(PIP_OPTIONS) --python $(VENV) --find-links $(VENV)/wheels
# Nothing is compiled on installing. Python compiles what it imports, and must keep that for the next process.
unexport PYTHONDONTWRITEBYTECODE
# Each file stays in one process, which builds its fixtures once. A process takes up to 3 GB, hence the limit.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-all lint docs gpu bench

demo: $(VENV)/.package
	$(BIN)/cellpipes demo

test: $(VENV)/.development
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.development
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A broken link is a warning, and a warning fails the build. Sphinx warns only of pages that it reads again,
# so every build starts afresh.
docs: $(VENV)/.docs
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/docs/html --doctree-dir build/docs/doctrees
	@echo "Open build/docs/html/index.html"

# The benchmark goes first, since with no GPU it stops with an error where the tests would only skip.
gpu: $(VENV)/.development
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/pytest -m cuda

bench: $(BENCH_VENV)/.peers
	$(BENCH_VENV)/bin/python -m benchmarks
	$(BENCH_VENV)/bin/python -m benchmarks.report

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(PIP_OPTIONS) uv

# uv installs many times faster than pip. pip fetches torch, since its settings may name a CPU build.
$(VENV)/.torch: requirements/constraints.txt | $(BIN)/uv
	$(BIN)/python -m pip download $(PIP_OPTIONS) --no-deps --dest $(VENV)/wheels torch
	touch $@

$(VENV)/.package: pyproject.toml $(VENV)/.torch
	$(INSTALL) --editable .
	touch $@

$(VENV)/.development: pyproject.toml $(wildcard requirements/*.txt) $(VENV)/.torch
	$(INSTALL) --editable ".[remote,lightning,scvi,soma]" --requirement requirements/development.txt
	touch $@ $(VENV)/.package

# The reference imports the integrations, so it needs their libraries.
$(VENV)/.docs: $(VENV)/.development
	$(INSTALL) --requirement requirements/docs.txt
	touch $@

# The peers need Python 3.12.
$(BENCH_VENV)/.peers: pyproject.toml benchmarks/requirements.txt | $(BIN)/uv
	UV=$(BIN)/uv bash scripts/make-venv.sh 3.12 $(BENCH_VENV)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BENCH_VENV) \
		--editable . --requirement benchmarks/requirements.txt
	touch $@
