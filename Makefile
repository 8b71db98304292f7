# Each target sets up what it needs in $(VENV), with the Python named by $(PYTHON).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: study test statistics lint benchmark calibration experiments notebooks docs

study: $(VENV)/.core
	$(BIN)/jaxoff study $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow" $(ARGS)

# The checks that are statistical or compile for long, and the calibration suite's quick slice.
statistics: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 -m slow
	$(BIN)/python -m experiments.calibration --quick

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.experiments
	$(BIN)/python -m experiments.benchmarks $(ARGS)

calibration: $(VENV)/.core
	$(BIN)/python -m experiments.calibration $(ARGS)

experiments: $(VENV)/.experiments
	$(BIN)/python -m experiments.paper $(ARGS)

# With ARGS=--store, the new outputs replace the stored ones.
notebooks: $(VENV)/.notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

docs: $(VENV)/.test
	$(BIN)/python docs/write_api.py
	$(BIN)/python docs/write_outputs.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(addprefix $(VENV)/.,test lint experiments notebooks): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
