# Each target makes the virtual environment first, if need be.
PYTHON ?= python3
BIN := .venv/bin
WORKERS := -n auto --maxprocesses 4
# Python on a GPU, or on the mock one where there is none.
ON_GPU := PYTHONPATH=tests $(BIN)/python -m mockgpu
# Bytecode is written on first import, which spares each later process from compiling torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cpu test-cuda test-sizes fuzz lint benchmark gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: test-cpu test-cuda

test-cpu: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest $(WORKERS) --dist loadfile

test-cuda: .venv/installed
	OMP_NUM_THREADS=1 $(ON_GPU) --or-skip -m pytest $(WORKERS) --cuda -m "not card and not slow"

# Each file gets its own processes, since segments that the first leaves would enlarge the card.
test-sizes: .venv/installed
	for sm in 80 90; do for name in full_size whole_card; do \
		MOCK_SM=$$sm $(ON_GPU) --force -m pytest $(WORKERS) --cuda -m slow tests/cuda/test_$$name.py || exit; \
	done; done

fuzz: .venv/installed
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy autoremat

benchmark: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python examples/benchmarks/compare.py $(ARGS)

gpu: .venv/installed
	$(BIN)/python tests/gpu_run.py $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
