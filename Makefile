PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORE := $(wildcard channels/_native/*/*.[ch])
WORKERS ?= 2
# Whole files, in order, so that a worker builds a module's or a folder's fixtures once.
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
STAGE := build/gpu
# Importing the benchmarks changes HOME, under which are the user's packages and CuPy's kernels.
STAGED := TENSORWIRE_TEST_GPU=real PYTHONPATH=$(CURDIR)/$(STAGE):$(CURDIR) \
	PYTHONUSERBASE="$${PYTHONUSERBASE:-$$HOME/.local}" \
	CUPY_CACHE_DIR="$${CUPY_CACHE_DIR:-$$HOME/.cupy/kernel_cache}"

.PHONY: demo test test-long test-versions test-one-gpu test-gpu lint bench bench-gpu \
	bench-nccl-overhead chaos soak fuzz clean $(STAGE)

demo: $(VENV)/.demo $(VENV)/.core
	$(BIN)/python examples/pipeline_generate.py $(ARGS)

test: $(VENV)/.dev $(VENV)/.core
	$(PYTEST) $(ARGS)

test-long: $(VENV)/.dev $(VENV)/.core
	$(PYTEST) -m long $(ARGS)
ifeq ($(ARGS),)
	$(MAKE) test-one-gpu test-versions test-arm
endif

# It installs five environments from conda-forge and PyPI in build/versions, about 8 GB in all.
test-versions:
	$(PYTHON) -m tests.versions $(ARGS)

# What test-gpu does on a machine with one GPU, on a simulated one.
test-one-gpu: $(VENV)/.dev $(VENV)/.core
	TENSORWIRE_TEST_GPU=one-simulated $(PYTEST) -m "" $(or $(ARGS),tests/gpu)

# These two use the environment of $(PYTHON), which has torch for CUDA, CuPy and NCCL. No Ray.
# A test can take minutes while CuPy's cache of compiled kernels is empty.
test-gpu: $(STAGE)
	$(STAGED) $(PYTHON) -m pytest -m "" -o timeout=900 --confcutdir tests/gpu tests/gpu $(ARGS)

bench-gpu: $(STAGE)
	$(STAGED) $(PYTHON) -m benchmarks.gpu $(ARGS)

$(STAGE):
	$(PYTHON) setup.py --quiet build --force --build-lib $@

bench: $(VENV)/.bench $(VENV)/.core $(if $(ARGS),,build/monarch)
	$(BIN)/python -m benchmarks $(ARGS)
ifeq ($(ARGS),)
	$(BIN)/python -m benchmarks.arrays
	$(BIN)/python -m benchmarks.chart
endif

bench-nccl-overhead: $(VENV)/.dev $(VENV)/.core
	$(BIN)/python -m benchmarks.nccl_overhead $(ARGS)

# Apart, because it brings many packages that Ray's workers would import. It is optional.
build/monarch:
	$(PYTHON) -m venv $@ && $@/bin/python -m pip install --quiet torchmonarch || rm -rf $@

chaos: $(VENV)/.dev $(VENV)/.core
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(VENV)/.dev $(VENV)/.core
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: $(VENV)/.dev $(VENV)/.fuzz $(VENV)/.core
	for target in control plain frames slot receiver envelopes; do $(BIN)/python -m tests.fuzz $$target $(ARGS) || exit; done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python .ci/check_types.py
	$(BIN)/python .ci/check_imports.py
	$(CC) -std=c11 -O2 -Wall -Wextra -Werror -fPIC -shared -o /dev/null channels/_native/*/*.c \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.bench $(VENV)/.demo $(VENV)/.dev $(VENV)/.fuzz: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@ $(VENV)/.core

$(VENV)/.core: setup.py $(CORE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	@touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info channels/_native/*.so

include .ci/wheels.mk .ci/arm.mk
