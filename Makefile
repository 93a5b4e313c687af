# Each target sets up its own environment in .venv. Needs Python 3.15 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench studies trust quick

demo: .venv/.runtime
	$(BIN)/flexlogit cluster example:heating "gas ~ temperature" --family gaussian

test: .venv/.dev
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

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
