# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
JOBS ?= 2
GPU_STAGES := 1-gpu 2-gpu 4-gpu 8-gpu

.PHONY: demo test integration sim-gpu $(GPU_STAGES) lint docs

demo: .venv/.baton
	$(BIN)/baton demo

test: .venv/.test
	$(BIN)/python test/run_suite.py --stage cpu

integration sim-gpu: .venv/.test
	BATON_TEST_REQUIRE_ALL=1 $(BIN)/python test/run_suite.py --stage $@ --jobs $(JOBS)

$(GPU_STAGES): .venv/.gpu
	BATON_TEST_REQUIRE_ALL=1 $(BIN)/python test/run_suite.py --stage $@

docs: .venv/.baton
	$(BIN)/python docs/write_flags.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.baton: pyproject.toml constraints.txt setup.py $(wildcard sgl-kernel/baton_kernel/cpp/csrc/*) | $(BIN)/python
	@echo "Installing Baton into .venv; torch can take a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.test: .venv/.baton
	$(INSTALL) '.[test]'
	@touch $@

# Mooncake's builds unpack to one package, so the one for CPUs must go first.
.venv/.gpu: .venv/.test
	$(BIN)/python -m pip uninstall --quiet --yes mooncake-transfer-engine-non-cuda mooncake-transfer-engine-cuda13
	$(INSTALL) '.[cuda,deepep,mooncake,nixl]'
	@touch $@
