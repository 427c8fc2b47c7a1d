PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-all test-gpu lint goldens bench

demo: $(VENV)/.examples
	$(BIN)/specgen render spec/examples/digits.yaml -o generated/
	rm -rf work_dirs/demo
	$(BIN)/torchrun --nproc-per-node 2 generated/digits/train.py --work-dir work_dirs/demo

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev
	$(PYTEST) $(PYTEST_FLAGS)

# Installs nothing: it needs only torch, pytest and the committed scripts.
test-gpu:
	$(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu -rs

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/black --check --quiet .
	$(BIN)/mypy

goldens: $(VENV)/.dev
	$(BIN)/specgen render spec/examples spec/variants -o generated/
	$(BIN)/python -m specgen.reference > docs/spec.md

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
