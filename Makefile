BIN := .venv/bin
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)
export ORT_DISABLE_TELEMETRY := 1
export CUDA_DRY_RUN ?= ../shared/tools/cuda-dry-run

.PHONY: demo test test-models test-slow test-gpu lint bench

# From /, because a version manager's python3 fails here if it lacks the version in .python-version.
.venv-uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet uv

# uv finds or downloads the interpreter that .python-version names.
.venv/.installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.[dev,dask]'
	touch $@

demo: .venv/.installed
	$(BIN)/blockspec show sandwich-norm
	$(BIN)/blockspec export sandwich-norm -o out/demo
	$(BIN)/blockspec verify out/demo

test: lint
	$(BIN)/pytest -q -n auto

# Downloads about 4 GB of checkpoints.
test-models: .venv/.installed
	$(BIN)/pytest -q -m downloads

test-slow: .venv/.installed
	$(BIN)/pytest -q -m slow

test-gpu: .venv/.installed
	$(BIN)/python -m tests.gpu

bench: .venv/.installed
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python benchmarks/training.py
	$(BIN)/python -m benchmarks.interfaces

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
