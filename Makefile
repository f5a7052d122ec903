# Every target first sets up what it needs, in a virtual environment. ARGS goes to the target's command:
#     make test ARGS="-k resume"
PYTHON ?= python3
VENV := .venv
PINS := requirements/pinned.txt

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint $(PINS)

.PHONY: run test lint bench check-gpu check-gpu-packages pins

run: $(VENV)/.project
	$(BIN)/engine run --plugin amp $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

# This one sets nothing up. It takes the torch that PYTHON has, or else the virtual environment's.
DEVICE := cuda
HAS_TORCH = $(shell $(PYTHON) -c 'from importlib.util import find_spec; print(find_spec("torch") or "")')
check-gpu:
	$(if $(HAS_TORCH),$(PYTHON),$(firstword $(wildcard $(BIN)/python) $(PYTHON))) -m benchmarks.gpu --device $(DEVICE) $(ARGS)

# What check-gpu needs beside torch and numpy, in pure Python, to take to a machine without a package index.
check-gpu-packages:
	$(PYTHON) -m pip install --constraint $(PINS) --upgrade --target build/check-gpu/packages \
		click pluggy rich tomli-w pytest pytest-timeout

# A local version, such as torch's "+cpu", names one platform's build, so it is no part of a pin.
pins:
	{ grep '^#' $(PINS); $(BIN)/python -m pip freeze --all --exclude-editable --exclude pip | sed 's/+.*//'; } > $(PINS).new
	mv $(PINS).new $(PINS)

# The build backend is installed here, and not in pip's isolated environment, so that it is pinned too.
$(VENV)/.backend: $(PINS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(BIN)/python -m pip --version 2>/dev/null || $(PYTHON) -m venv $(VENV)
	$(INSTALL) hatchling editables
	touch $@

$(VENV)/.project: $(VENV)/.backend pyproject.toml
	$(INSTALL) --no-build-isolation --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.backend pyproject.toml requirements/dev.txt examples/hookloop-lookahead/pyproject.toml
	$(INSTALL) --no-build-isolation --requirement requirements/dev.txt
	touch $@ $(VENV)/.project
