# Each target sets up what it needs in $(VENV). To use $(PYTHON) as it is instead: make test VENV=

PYTHON ?= python3
VENV ?= .venv
DEMO_SIZE ?= MEDIUM
PYTEST_FLAGS ?=
PIP_FLAGS ?=
LIBRARIES ?=

ifeq ($(VENV),)
PY := $(PYTHON)
else
PY := $(VENV)/bin/python
INSTALLED := $(VENV)/.installed
INSTALLED_DEV := $(VENV)/.installed-dev
endif

# Not "auto", which would keep the smaller benchmarks off the GPU.
BEST_TARGET = $$($(PY) -c 'import polyacc; print("cuda" if polyacc.device_name() else "cpu")')

.PHONY: demo test test-with install-dev lint gpu-check docs-check libraries-check

# Run PolyBench on the GPU if there is one, else on the CPU.
demo: $(INSTALLED)
	@$(PY) -m polybench --size $(DEMO_SIZE) --target "$(BEST_TARGET)"

# Many tests start processes, which would each compile the source again where Python may not write bytecode.
test: $(INSTALLED_DEV)
	$(PY) -m compileall -q polyacc polybench
	$(PY) -m pytest -n auto --dist worksteal $(PYTEST_FLAGS)

# The tests on another Python and numba: make test-with PYTHON_VERSION=3.12 NUMBA=0.65
test-with:
	python=$$(.ci/environment '$(PYTHON_VERSION)' '$(NUMBA)') && $(MAKE) test VENV= PYTHON="$$python"

install-dev: $(INSTALLED_DEV)

lint: $(INSTALLED_DEV)
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy
	$(PY) -c 'from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))'

# Everything that needs a real GPU, in under ten minutes. Logs and figures go to results/.
gpu-check: $(INSTALLED_DEV)
	scripts/gpu-check $(PY) results

# The code blocks of the README and the docs, against a wheel in an environment of its own.
docs-check:
	$(PYTHON) scripts/check_docs.py

# Published numba libraries under `polyacc exec --verify`, beside plain numba: make libraries-check LIBRARIES=pandas
libraries-check: build/libraries/.installed
	build/libraries/bin/python scripts/check_libraries.py $(LIBRARIES)

build/libraries/.installed: setup.cfg pyproject.toml scripts/library-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) --editable . --requirement scripts/library-requirements.txt
	@touch $@

$(VENV)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet $(PIP_FLAGS) --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PY) -m pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	@touch $@
