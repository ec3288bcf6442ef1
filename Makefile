# Every target sets up what it needs in $(VENV). TORCH picks the release to install there.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.11

BIN := $(abspath $(VENV))/bin
NATIVE := $(shell find csrc cuda metal -type f)
FORMATTED := $(NATIVE) $(shell find tests -name '*.h' -o -name '*.cpp')

.PHONY: demo test test-slow test-cross test-sanitized test-install gpu-check bench lint format clean

demo: $(VENV)/with-test
	$(BIN)/python -m batchops demo

test: $(VENV)/with-test
	$(BIN)/python -m pytest

test-slow: $(VENV)/with-test
	$(BIN)/python -m pytest -m slow

test-cross: $(VENV)/with-test
	$(BIN)/python -m pytest -m cross

test-sanitized: $(VENV)/with-test
	PATH="$(BIN):$$PATH" tests/sanitize.sh

test-install: $(VENV)/with-test
	TORCH='$(TORCH)' $(BIN)/python -m pytest tests/install

bench: $(VENV)/with-bench
	rm -rf build/bench && mkdir -p build/bench
	$(BIN)/python -m pytest bench -q --threads 2 --benchmark-json build/bench/2.json $(BENCH)
	$(BIN)/python -m pytest bench -q --threads 1 --benchmark-json build/bench/1.json $(BENCH) -m sweep
	$(BIN)/python bench/report.py build/bench

# Uses the Python that is active, and no network.
gpu-check:
	PYTHON=$(PYTHON) tests/gpu/check.sh

lint: $(VENV)/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(VENV)/with-lint
	$(BIN)/ruff check --fix --select I
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(FORMATTED)

clean:
	rm -rf build python/*.egg-info python/batchops/*.so python/batchops/_metal/shaders $(VENV)/with-*

$(VENV)/tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' 'setuptools>=77' pybind11 ninja numpy
	@touch $@

# An editable install with one extra. Only what has changed is compiled again.
$(VENV)/with-%: $(VENV)/tools setup.py pyproject.toml $(NATIVE)
	@echo "Installing batchops; compiling the kernels takes a few minutes the first time."
	PATH="$(BIN):$$PATH" $(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[$*]'
	@touch $@
