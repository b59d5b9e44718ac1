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

# With the Python that is on PATH if there is no .venv: a cluster's own torch will do, with nothing else.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))

gpu:
	@$(GPU_PYTHON) scripts/first_gpu.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
