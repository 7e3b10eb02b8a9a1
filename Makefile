PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Two processes of one thread each: tiny models gain nothing from more threads.
IN_PARALLEL := --numprocesses 2 --dist loadfile
VERSIONS := oldest transformers-4

.PHONY: demo test test-gpu test-models test-versions test-install test-slow fuzz sweep lint docs bench

demo: .venv/installed
	$(BIN)/batchloom demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(IN_PARALLEL)

# With BIN= it uses that environment as it is.
test-gpu: $(if $(filter .venv/bin,$(BIN)),.venv/installed-dev)
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else f"make test-gpu needs a CUDA device, and torch {torch.__version__} finds none")'
	HF_HUB_OFFLINE=1 PYTHONPATH=src $(BIN)/python -m pytest -q -m cuda
	HF_HUB_OFFLINE=1 PYTHONPATH=src $(BIN)/python -m benchmarks.gpu

test-models: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(IN_PARALLEL) -m real_model

test-versions: .venv/installed-dev $(VERSIONS:%=.venv-%/installed)
	for venv in $(VERSIONS:%=.venv-%) .venv; do \
		OMP_NUM_THREADS=1 $$venv/bin/pytest -q $(IN_PARALLEL) tests/hosts || exit 1; \
	done

test-install: .venv/installed-dev
	$(BIN)/pytest -q -m install

test-slow: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(IN_PARALLEL) -m slow

fuzz: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -m fuzz

sweep: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.sweep

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python -m tests.api.reference
	$(BIN)/python -m benchmarks.chart

bench: .venv/installed
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "batchloom needs Python 3.10 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@

.venv-%/installed: tests/versions/%.txt pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0
	$(@D)/bin/python -m pip install --quiet --requirement $< --editable '.[datasets,accelerate,lightning]' \
		peft pytest pytest-timeout pytest-xdist
	touch $@
