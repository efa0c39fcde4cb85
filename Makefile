PYTHON ?= python3
# mdpsolver, a peer in the benchmarks, has no build for a later Python.
PEER_PYTHON ?= python3.14
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal
ROUNDING := tests/solvers/test_bounds.py tests/linear/test_rungs.py

# The stamp names the Python that made the environment, so that another one makes it anew.
WHICH := import sys, zlib; print(zlib.crc32((sys.version + sys.base_prefix).encode()))
VENV := .venv/.python-$(shell $(PYTHON) -c '$(WHICH)')

.PHONY: demo test test-all lint docs benchmark gpu

demo: .venv/.product
	mkdir -p out
	$(BIN)/jaxdp sweep jack --move-cost 0:4:8 --rent 5:15:8 --requests-1 2:5:8 --requests-2 2:5:8 --plot out/jack_sweep.png

# Compiling takes most of the time, so only the tests of rounding get XLA's optimisations.
test: CHOSEN = -m "not slow"
# Many tests compile the same programs, so the processes of one run share them.
test test-all: export JAX_COMPILATION_CACHE_DIR = $(CURDIR)/out/programs
test test-all: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
test test-all: .venv/.test
	rm -rf out/programs
	$(PYTEST) $(CHOSEN) $(ROUNDING)
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(PYTEST) $(CHOSEN) $(ROUNDING:%=--ignore %)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Strict mode fails on a broken link. A faulty docstring only prints, so that is checked too.
docs: export PYTHONPATH = docs/extensions
docs: .venv/.docs
	mkdir -p out
	$(BIN)/zensical build --clean >out/docs.log 2>&1 || { cat out/docs.log; exit 1; }
	@! grep -v -E '^(Build (started|finished)|No issues found)' out/docs.log
	@echo "the manual is in site/"

benchmark: .venv/.peers .venv/mdpsolver/.ready
	$(BIN)/python -m experiments.benchmarks

gpu: export JAX_PLATFORMS = cuda,cpu
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: .venv/.test .venv/.cuda
	$(BIN)/python -c 'import jax; print(jax.devices("gpu"))'
	$(BIN)/python -m experiments.benchmarks gpu --seed 1 --memory 48 --output out/gpu.md
	$(PYTEST)

$(VENV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "jaxdp needs Python 3.15 or later: make PYTHON=python3.15")'
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.product: pyproject.toml $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test .venv/.lint .venv/.docs .venv/.peers .venv/.cuda: .venv/.%: pyproject.toml $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

.venv/.development: pyproject.toml $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test,lint,docs]'
	touch $@ .venv/.product .venv/.test .venv/.lint .venv/.docs

.venv/mdpsolver/.ready: $(VENV)
	$(PEER_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet mdpsolver scipy
	touch $@
