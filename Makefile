# Each target sets up its own environment in .venv. Needs Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench studies trust quick

demo: .venv/.runtime
	$(BIN)/flexlogit cluster example:betablocker "deaths ~ treated" --trials total --groups center

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks.run

studies: .venv/.dev
	$(BIN)/python -m studies

trust: .venv/.dev
	$(BIN)/python -m trust --page

quick: .venv/.dev
	$(BIN)/python -m trust --quick
	$(BIN)/python -m studies --quick

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ .venv/.runtime
