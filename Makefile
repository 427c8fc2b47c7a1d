PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-all test-old-torch test-gpu lint goldens bench

demo: $(VENV)/.examples
	$(BIN)/specgen render spec/examples/digits.yaml -o generated/
	$(BIN)/torchrun --nproc-per-node 2 generated/digits/train.py --device cpu
	cat work_dirs/digits/metrics.json

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev
	$(PYTEST) $(PYTEST_FLAGS)

test-old-torch: $(VENV)/.dev .venv-torch/1.13/.ready .venv-torch/2.4/.ready
	$(PYTEST) tests/old_torch

OLD_1.13 := "pytorch=1.13.*=cpu*" "torchvision=0.14.*=cpu*" "numpy<2"
OLD_2.4 := "pytorch=2.4.1=cpu*" "torchvision=0.19.*=cpu*" numpy

.venv-torch/%/.ready:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.10 pip $(OLD_$*)
	$(@D)/bin/python -m pip install --quiet hotcoco safetensors scikit-image scikit-learn tqdm $(filter "numpy%,$(OLD_$*))
	touch $@

# Installs nothing: it needs pytest, and the committed scripts with their imports.
test-gpu:
	$(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu -rs
	$(PYTHON) -m benchmarks.gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/black --check --quiet .
	$(BIN)/mypy
	PYTHONPATH=templates $(BIN)/lint-imports --no-cache --no-logo

goldens: $(VENV)/.dev
	$(BIN)/specgen render spec/examples spec/variants spec/full -o generated/
	$(BIN)/python -m specgen.reference > docs/spec.md

bench: .venv-bench/.peers
	.venv-bench/bin/python -m benchmarks.steps
	.venv-bench/bin/python -m benchmarks.pipelines
	$(BIN)/python -m benchmarks.runs
	$(BIN)/python -m benchmarks.scoring
	$(BIN)/python -m benchmarks.rendering

# The peers get an environment of their own, which borrows torch from the main one.
.venv-bench/.peers: $(VENV)/.dev
	$(PYTHON) -m venv .venv-bench
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv-bench/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	.venv-bench/bin/pip install --quiet pytorch-lightning accelerate pytorch-ignite opencv-python-headless
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
