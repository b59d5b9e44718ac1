PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

QUICK := tests/attention tests/data tests/test_compat.py tests/test_fingerprint.py \
	-k "not triton and not compile and not passes_check"

.PHONY: train quick test pytest lint soak gpu

train: $(VENV)/.installed
	$(BIN)/python train.py $(ARGS)

quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 $(QUICK) $(ARGS)

test: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory -j 2 lint pytest

# The allocator would hand every large tensor back to the system, and fault it in again.
pytest: $(VENV)/.installed-dev
	MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=2000000000 $(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.installed-dev
	$(BIN)/pytest -m slow $(ARGS)

# With the Python that is on PATH if there is no .venv: a cluster's own torch will do, without Hydra or W&B.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed-dev),$(BIN)/python,$(PYTHON))

gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA device.")'
	$(GPU_PYTHON) -m pytest -m gpu tests/attention/test_triton.py tests/attention/test_variants.py
	$(GPU_PYTHON) scripts/benchmark.py attention --json
	@if $(GPU_PYTHON) -c 'import hydra, lightning, timm, wandb' 2>/dev/null; then \
		$(GPU_PYTHON) -m pytest -m gpu tests/training && $(GPU_PYTHON) scripts/benchmark.py train --json; \
	else echo 'Left out the training tests and benchmark: they need `pip install ".[dev]"`.'; fi

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
