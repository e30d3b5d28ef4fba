# Every target sets up what it needs: the Python environment in .venv, other programs in .build.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Otherwise each of the many subprocesses would compile the CDK again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test pytest quick lint examples demo local soak mutants bench verify-aws setup

test: $(READY)
	@$(MAKE) --no-print-directory --jobs=2 lint pytest

# One process more than CI has cores, because some tests wait for servers.
pytest: $(READY)
	$(BIN)/pytest --numprocesses=3 --dist=loadgroup --no-loadscope-reorder $(ARGS)

quick: $(READY)
	$(BIN)/pytest -q --timeout=60 -m "not slow" tests/unit/runtime tests/behavior tests/unit/tools tests/simulation/test_*races.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Apart from `test`, because the deployment tools take minutes.
examples: $(READY)
	$(BIN)/pytest --numprocesses=2 tests/deployment $(ARGS)

demo: $(READY)
	@$(BIN)/python -m local.demo

local: $(READY)
	@$(BIN)/python -m $(if $(APP),local.any_app "$(APP)" $(ARGS),local.playground)

soak: $(READY)
	$(BIN)/python -m tests.simulation.soak $(ARGS)

mutants: $(READY)
	$(BIN)/python -m tests.mutants $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

verify-aws: $(READY)
	@$(BIN)/python -m verify_aws $(ARGS)

# Lambda's Python compiles the reference app's libraries.
setup: $(READY)
	@test -e $(BIN)/python3.14 || ln -sf "$$($(BIN)/python -c 'import local.install as i; print(i.install_python("3.14"))')" $(BIN)/python3.14

$(READY): requirements-dev.txt pyproject.toml
	@echo "Installing the pinned Python packages in .venv"
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: name one, as in make PYTHON=python3.12")'
	@test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --constraint requirements-dev.txt uv; }
	@$(BIN)/uv pip install --quiet --python .venv --requirements requirements-dev.txt --editable .
	@touch $@
