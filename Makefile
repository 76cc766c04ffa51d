# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test integration lint

demo: .venv/.baton
	$(BIN)/baton demo

test: .venv/.test
	$(BIN)/python test/run_suite.py --stage cpu

integration: .venv/.test
	$(BIN)/python test/run_suite.py --stage integration

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.baton: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Baton into .venv; torch can take a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.test: .venv/.baton
	$(INSTALL) '.[test]'
	@touch $@
