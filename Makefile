PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
# The simulated GPU needs torch's CUDA build (6 GB), so it has an environment of its own.
GPUSIM_VENV ?= .venv-gpusim
ON_GPUSIM := tools/gpusim/run $(GPUSIM_VENV)/bin/python
# So have both ends of torch's range. uv installs each in a quarter of pip's time.
UV := .venv-uv/bin/uv
TWO_RANKS := -m torch.distributed.run --standalone --nproc-per-node 2
FIREFOX ?= /usr/bin/firefox-esr
PYTHON_newest ?= $(PYTHON)
PYTHON_lowest ?= python3.10
# The main job, and what rests on torch's internals and differs between its versions.
VERSION_TESTS ?= tests/integration/test_installed.py::test_distilgpt2_is_almost_wholly_attributed \
	$(addprefix tests/integration/,test_compile.py test_inside_compile.py test_torch_warnings.py \
		test_size_limit.py test_endings.py::test_a_forked_childs_exit_takes_nothing_from_its_parent)
# Many containers set this. Where there is no bytecode yet, each process would then compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-gpusim setup-newest setup-lowest demo lint
.PHONY: test test-fast test-firefox test-newest test-lowest test-gpu test-gpusim test-gpusim-itself test-on-gpusim
.PHONY: check-gpu check-gpusim
.PHONY: bench bench-alerts bench-compile bench-gains bench-history bench-stragglers

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable ".[test,lint]"
	touch $@

setup-gpusim: $(GPUSIM_VENV)/.installed

$(GPUSIM_VENV)/.installed: pyproject.toml tools/gpusim/requirements.txt
	PYTHON=$(PYTHON) tools/gpusim/setup $(GPUSIM_VENV) --quiet --editable . hypothesis pytest-xdist peft "transformers[torch]" \
		diffusers timm trl
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

# As users install it: a copy of the package, with none of the extras that could hide a missing dependency.
setup-newest setup-lowest: setup-%: $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_$*) .venv-$*
	$(UV) pip install --quiet --python .venv-$* --constraint constraints-$*.txt --refresh-package lt-modprof \
		. transformers hypothesis pytest pytest-xdist

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --ignore tests/gpu $(PYTEST_OPTIONS)

test-fast: setup
	$(BIN)/python -m pytest --numprocesses 2 tests/unit

# Newer Playwrights send a command that Firefox lacks. This one cannot switch its theme or its scripts.
test-firefox: setup
	$(BIN)/python -m pip install --quiet --upgrade --target build/playwright playwright==1.60.0
	PYTHONPATH=build/playwright:src LT_MODPROF_FIREFOX=$(FIREFOX) $(BIN)/python -m pytest tests/browser \
		-k "not systems_theme and not without_javascript" $(PYTEST_OPTIONS)

# For the whole suite on one end: make test VENV=.venv-full-newest CONSTRAINTS=constraints-newest.txt
test-newest test-lowest: test-%: setup-%
	.venv-$*/bin/python -m pytest --numprocesses 2 --dist loadgroup $(VERSION_TESTS)

test-gpu: setup
	$(BIN)/python -m pytest tests/gpu

test-gpusim: test-gpusim-itself test-on-gpusim

test-gpusim-itself: $(GPUSIM_VENV)/.installed
	$(ON_GPUSIM) -m pytest tools/gpusim/selftest.py

test-on-gpusim: $(GPUSIM_VENV)/.installed
	GPUSIM_DEVICES=2 $(ON_GPUSIM) -m pytest tests/gpu

# In the environment that you train in, so it installs nothing.
check-gpu:
	$(PYTHON) benchmarks/gpu_check

check-gpusim: $(GPUSIM_VENV)/.installed
	GPUSIM_CUPTI_LAUNCH_US=5 $(ON_GPUSIM) benchmarks/gpu_check --seconds 900 $(CHECK_CASES)

node_modules/.installed: package.json
	npm install --no-audit --no-fund --no-package-lock
	touch $@

lint: setup node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npx eslint src/lt_modprof/reporters/html/static src/lt_modprof/reporters/tensorboard

bench: setup $(GPUSIM_VENV)/.installed
	$(BIN)/python benchmarks/window_cost.py --breakdown --slow-rounds 6
	$(BIN)/python benchmarks/window_cost.py --compile
	$(BIN)/python $(TWO_RANKS) benchmarks/window_cost.py
	$(ON_GPUSIM) benchmarks/window_cost.py --device cuda --breakdown --slow-rounds 6
	$(ON_GPUSIM) benchmarks/window_cost.py --device cuda --compile
	GPUSIM_DEVICES=2 $(ON_GPUSIM) $(TWO_RANKS) benchmarks/window_cost.py --device cuda
	$(BIN)/python benchmarks/step_cost.py
	$(ON_GPUSIM) benchmarks/step_cost.py --device cuda
	$(BIN)/python benchmarks/real_step_cost.py
	$(ON_GPUSIM) benchmarks/real_step_cost.py --device cuda
	$(BIN)/python benchmarks/straggler_cost.py
	$(ON_GPUSIM) benchmarks/straggler_cost.py --device cuda
	$(BIN)/python benchmarks/run_cost.py
	$(BIN)/python benchmarks/whole_run_cost.py
	$(BIN)/python benchmarks/window_memory.py
	$(BIN)/python benchmarks/report_speed.py --floor
	$(BIN)/python benchmarks/large_trace.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/many_ranks.py

bench-compile: setup $(GPUSIM_VENV)/.installed
	$(BIN)/python benchmarks/compiled.py
	$(ON_GPUSIM) benchmarks/compiled.py --device cuda

bench-gains: $(GPUSIM_VENV)/.installed
	GPUSIM_DEVICES=2 $(ON_GPUSIM) benchmarks/gains.py

bench-stragglers: setup $(GPUSIM_VENV)/.installed
	$(BIN)/python benchmarks/stragglers.py --runs 100 --jobs 8 --seed 201
	$(BIN)/python benchmarks/stragglers.py --runs 16 --jobs 2 --seed 202 --ranks 4 --loop lightning
	GPUSIM_DEVICES=2 $(ON_GPUSIM) benchmarks/stragglers.py --runs 32 --jobs 4 --seed 203 --device cuda --step-ms 200

bench-alerts: setup $(GPUSIM_VENV)/.installed
	for machine in idle beside; do \
		$(BIN)/python benchmarks/alert_noise.py record --machine $$machine && \
		$(BIN)/python benchmarks/alert_noise.py live --machine $$machine --runs 4 || exit; done
	$(ON_GPUSIM) benchmarks/alert_noise.py record --device cuda --windows 20
	$(ON_GPUSIM) benchmarks/alert_noise.py live --device cuda --runs 4
	$(BIN)/python benchmarks/alert_noise.py replay

bench-history: setup $(GPUSIM_VENV)/.installed
	$(ON_GPUSIM) benchmarks/alert_noise.py record --device cuda --windows 30 --seed 131 --folder build/history-windows
	$(BIN)/python benchmarks/history_errors.py --seed 133 --folder build/history-windows
	$(BIN)/python benchmarks/history_speed.py
