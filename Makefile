PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python .ci/install_requirements.py
MINIMUM_VENV ?= .venv-minimum
# One more than the cores of CI, because many tests wait for a server.
WORKERS ?= 3
# One thread for each worker: idle OpenMP and BLAS threads spin, on the cores that the other workers need.
THREAD_LIMITS := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 RAYON_NUM_THREADS=1 POLARS_MAX_THREADS=1
# tests/file_order.py sorts the files. By default, xdist would sort them again, by their number of tests.
PYTEST_OPTIONS := --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder -p file_order

.PHONY: demo test test-minimum test-extras test-images lint tools constraints

demo: .venv/all.installed
	$(BIN)/sentkit demo

# ARGS goes to pytest, as in `make test ARGS="tests/data -x"`.
test: .venv/dev.installed
	$(THREAD_LIMITS) $(BIN)/pytest $(PYTEST_OPTIONS) $(ARGS)

# The same tests, with each dependency at its lower bound in pyproject.toml.
test-minimum: | $(BIN)/python
	$(INSTALL) $(MINIMUM_VENV) --minimum --upgrade --exact pip --editable '.[dev]'
	rm -f $(MINIMUM_VENV)/bin/perf_analyzer  # tritonclient 2.60 installs one that needs glibc 2.38
	$(THREAD_LIMITS) $(MINIMUM_VENV)/bin/pytest $(PYTEST_OPTIONS) $(ARGS)

# Installs the wheel with each extra into an empty environment, runs its commands, and prints its size. It also
# runs the Ray example, whose cluster takes a minute.
test-extras: .venv/dev.installed
	$(BIN)/pytest tests/extras $(ARGS)

# With PACKAGE=DIRECTORY, tests only the server image, on that output of `sentkit package`.
test-images: export PATH := $(PATH):$(CURDIR)/.tools/bin:/usr/sbin
test-images: .venv/dev.installed
	.ci/install-packages images
	{ command -v helm && command -v docker-compose; } >/dev/null || .ci/install-tools
	SENTKIT_TEST_PACKAGE="$(PACKAGE)" $(BIN)/pytest tests/images$(if $(PACKAGE),/test_server.py)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

tools: .venv/all.installed
	.ci/install-tools
	ln -sf ../../.tools/bin/perf_analyzer $(BIN)/

# Rewrites constraints.txt from an empty environment. It keeps each pin: delete a line first to upgrade that package.
constraints: | $(BIN)/python
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	PIP_COMPILE=0 $(INSTALL) "$$directory" --constraint constraints.txt uv --editable '.[dev]'; \
	$(BIN)/python -m pip --python "$$directory" freeze --exclude-editable > "$$directory/pins"; \
	{ grep '^#' constraints.txt; sed 's/+.*//' "$$directory/pins"; } > "$$directory/constraints.txt"; \
	cp "$$directory/constraints.txt" .

# The extra `dev` includes `all`.
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .venv --constraint constraints.txt --editable '.[$*]'
	touch $@ .venv/all.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv
