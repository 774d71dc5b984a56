PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test test-gpu lint bench bench-alerts

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-gpu: setup
	$(BIN)/python -m pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python benchmarks/window_cost.py
	$(BIN)/python benchmarks/step_cost.py
	$(BIN)/python benchmarks/report_speed.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/gpu.py

bench-alerts: setup
	$(BIN)/python benchmarks/alert_noise.py --active 20
	$(BIN)/python benchmarks/alert_noise.py --active 3
