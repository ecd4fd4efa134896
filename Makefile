# Each target makes the virtual environment first, if need be.
PYTHON ?= python3
BIN := .venv/bin
# Bytecode is written on first import, which spares each later process from compiling torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test fuzz lint benchmark

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

fuzz: .venv/installed
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy autoremat

benchmark: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python examples/benchmarks/compare.py $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
