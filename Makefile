PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test quick lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt pipelines/riskheads.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/riskheads demo

test: install
	$(BIN)/pytest

quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'not ray' --numprocesses 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.compare
