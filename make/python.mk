# The Python package's tests and checks.
#
# They run in .venv, which is made once from pyproject.toml's `dev` group. VENV=<folder> names an
# environment to use as it is, and PYTEST_FLAGS passes options to pytest.

PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?=
FREE_THREADED_PYTHON ?= python3.14t
WHEEL_TARGETS ?= $(KEY_TARGETS)

PYTHON_BUILD := $(abspath $(BUILD))/wheel
VENV_READY := $(if $(filter .venv,$(VENV)),.venv/ready)
PACKAGE_FILES := CMakeLists.txt pyproject.toml \
    $(shell find cmake include python src -type f ! -name '*.pyc' ! -name '*.so')

# Runs Python with halftile importable, for a goal that depends on python-install. Bytecode is
# cached on first import, which costs far less than compiling all of torch as it is installed.
RUN_PYTHON = PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(PYTHON_BUILD)/site $(abspath $(VENV))/bin/python

.PHONY: python-install test-python test-free-threaded lint-python format-python

test: test-python
lint: lint-python
format: format-python

.venv/ready: pyproject.toml
	@tools/need python3-dev python3-venv
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet 'pip>=25.1'
	.venv/bin/python -m pip install --quiet --no-compile --group dev
	@touch $@

# One compilation serves everything: the wheel is built from the sdist, and the tests import what
# the wheel installs. The C tests cover the instruction sets that it leaves out. It is built
# inside the checkout, and laid out like $(BUILD), so that a compiler cache can serve both.
$(PYTHON_BUILD)/ready: $(PACKAGE_FILES) $(VENV_READY) | toolchain
	rm -rf $(PYTHON_BUILD)
	mkdir -p $(PYTHON_BUILD)
	TMPDIR=$(PYTHON_BUILD) $(VENV)/bin/python -m build --quiet --outdir $(PYTHON_BUILD) \
	    --config-setting build-dir=build \
	    --config-setting 'cmake.define.HALFTILE_TARGETS=$(WHEEL_TARGETS)'
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $(PYTHON_BUILD)/site \
	    $(PYTHON_BUILD)/*.whl
	@touch $@

python-install: $(PYTHON_BUILD)/ready

test-python: python-install
	$(RUN_PYTHON) -m pytest --quiet $(PYTEST_FLAGS)

# Not part of `test`, as Debian has no such Python. It runs the tests of the extension's own state.
test-free-threaded: toolchain
	$(FREE_THREADED_PYTHON) -m venv $(BUILD)/free-threaded
	$(BUILD)/free-threaded/bin/python -m pip install --quiet . hypothesis pytest torch \
	    --config-settings 'cmake.define.HALFTILE_TARGETS=$(KEY_TARGETS)'
	$(BUILD)/free-threaded/bin/python -m pytest --quiet $(PYTEST_FLAGS) \
	    $(patsubst %,tests/python/test_%.py,dlpack free_threading threads torch_tensors)

lint-python: $(VENV_READY)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

format-python: $(VENV_READY)
	$(VENV)/bin/ruff check --quiet --select I --fix
	$(VENV)/bin/ruff format
