PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo environments conda-environments test test-all test-old-torch test-openmmlab zoo test-gpu test-gpu-rehearsal lint goldens bench

demo: $(VENV)/.examples
	$(BIN)/specgen render spec/examples/digits.yaml -o generated/
	$(BIN)/torchrun --nproc-per-node 2 generated/digits/train.py --device cpu
	cat work_dirs/digits/metrics.json

environments: $(VENV)/.dev conda-environments

# One at a time, since they share micromamba's cache.
conda-environments:
	$(MAKE) --jobs 1 $(patsubst %,.venv-torch/%/.ready,1.13 2.4 mmcv mmengine)

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: $(VENV)/.dev
	$(PYTEST) $(PYTEST_FLAGS)

test-old-torch: $(VENV)/.dev .venv-torch/1.13/.ready .venv-torch/2.4/.ready
	$(PYTEST) tests/old_torch

CONDA_1.13 := "pytorch=1.13.*=cpu*" "torchvision=0.14.*=cpu*" "numpy<2"
CONDA_2.4 := "pytorch=2.4.1=cpu*" "torchvision=0.19.*=cpu*" numpy
CONDA_mmcv := $(CONDA_1.13) "mmcv-full=1.7.1=cpu*" "setuptools<70"
CONDA_mmengine := "pytorch=2.1.*=cpu*" "torchvision=0.16.*=cpu*" "mmcv=2.1.0=cpu*" "numpy<2" "setuptools<70"
PIP_2.4 := safetensors scikit-image scikit-learn
PIP_1.13 := $(PIP_2.4) "numpy<2"
PIP_zoo := scikit-image albumentations==1.3.1 timm==0.6.13 fairscale "opencv-python-headless<4.12" "numpy<2"
PIP_mmcv := mmdet==2.28.2 mmcls==0.25.0 mmedit==0.16.1 yapf==0.40.1 $(PIP_zoo)
PIP_mmengine := mmdet==3.3.0 mmsegmentation==1.2.2 mmpretrain==1.2.0 ftfy regex $(PIP_zoo)

.venv-torch/%/.ready:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.10 pip $(CONDA_$*)
	$(@D)/bin/python -m pip install --quiet hotcoco tqdm $(PIP_$*)
	touch $@

test-openmmlab: $(VENV)/.dev .venv-torch/mmcv/.ready .venv-torch/mmengine/.ready
	$(PYTEST) tests/openmmlab

zoo: $(VENV)/.dev .venv-torch/mmcv/.ready .venv-torch/mmengine/.ready
	PYTHONPATH=tests:tests/openmmlab $(BIN)/python tests/openmmlab/zoo.py $(ZOO_FLAGS)

# Installs nothing: it needs pytest, and the committed scripts with their imports.
test-gpu:
	$(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu -rs
	$(PYTHON) -m benchmarks.gpu

# It shows that those tests run, and nothing about a GPU.
test-gpu-rehearsal: $(VENV)/.dev
	SPECGEN_NO_SKIPS= SPECGEN_TEST_DEVICE=cpu $(BIN)/pytest --confcutdir tests/gpu tests/gpu/test_gpu.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/black --check --quiet .
	$(BIN)/python lint/packed_code.py gen templates generated
	$(BIN)/mypy
	$(BIN)/mypy --config-file lint/scripts.ini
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
	$(BIN)/python -m benchmarks.results
	$(BIN)/python -m benchmarks.sharding
	$(BIN)/python -m benchmarks.opening
	$(BIN)/python -m benchmarks.recomputing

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
