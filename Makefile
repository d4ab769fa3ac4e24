# Each target sets up what it needs in $(VENV). To use $(PYTHON) as it is instead: make test VENV=

PYTHON ?= python3
VENV ?= .venv
DEMO_SIZE ?= MEDIUM
PYTEST_FLAGS ?=

ifeq ($(VENV),)
PY := $(PYTHON)
else
PY := $(VENV)/bin/python
INSTALLED := $(VENV)/.installed
INSTALLED_DEV := $(VENV)/.installed-dev
endif

# Not "auto", which would keep the smaller benchmarks off the GPU.
BEST_TARGET = $$($(PY) -c 'import polyacc; print("cuda" if polyacc.device_name() else "cpu")')

.PHONY: demo test lint gpu-check

# Run PolyBench on the GPU if there is one, else on the CPU.
demo: $(INSTALLED)
	@$(PY) -m polybench --size $(DEMO_SIZE) --target "$(BEST_TARGET)"

# Many tests start processes, which would each compile the source again where Python may not write bytecode.
test: $(INSTALLED_DEV)
	$(PY) -m compileall -q polyacc polybench
	$(PY) -m pytest -n auto $(PYTEST_FLAGS)

lint: $(INSTALLED_DEV)
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

# Everything that needs a real GPU, in under ten minutes. Logs and figures go to results/.
gpu-check: $(INSTALLED_DEV)
	scripts/gpu-check $(PY) results

$(VENV)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PY) -m pip install --quiet --editable '.[dev]'
	@touch $@
