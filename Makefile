PYTHON ?= python3
BIN := .venv/bin
# Most of torch is never imported, and compiling all of it takes longer than the rest of the install.
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint pytest

demo: .venv/installed
	$(BIN)/endospore demo

# The linters run beside the tests, and fill the time that those spend waiting for deadlines to pass.
test: MARKS := not thorough
test test-all: .venv/installed-dev
	$(MAKE) --jobs 2 --no-print-directory lint pytest MARKS='$(MARKS)'

pytest: .venv/installed-dev
	$(PYTEST) -m '$(MARKS)'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	touch $@

.PHONY: api bench interop fuzz soak test-cluster test-nccl

# A test that lacks Slurm's programs fails, and names the packages.
test-cluster: .venv/installed-dev
	$(PIP) --editable '.[ray]'
	$(BIN)/pytest tests/cluster/test_*.py $(CLUSTER)

test-nccl: .venv-nccl/installed
	.venv-nccl/bin/pytest tests/nccl/test_*.py $(NCCL)

api: .venv/installed-dev
	$(BIN)/python -m tests.api.reference

bench: .venv/installed-dev .venv-mindspore/installed .venv-torchft/installed .venv-lm-resiliency/installed
	$(BIN)/python benchmarks/everything.py $(BENCH)

interop: .venv/installed-dev .venv-mindspore/installed .venv-mindspore-newest/installed
	$(BIN)/pytest tests/interop/check_*.py

fuzz: .venv/installed-dev
	$(BIN)/python -m tests.fuzz.fuzz_parsers $(FUZZ)

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak.soak $(SOAK)
	$(BIN)/python -m tests.soak.strikes $(STRIKES)
	$(BIN)/python -m tests.soak.endings $(ENDINGS)

# MindSpore needs NumPy 1, and torchft an old OpenTelemetry, so each has an environment of its own.
.venv-mindspore/installed:
	$(PYTHON) -m venv .venv-mindspore
	.venv-mindspore/bin/pip install --quiet --constraint constraints.txt mindspore==2.7.1 'numpy<2'
	touch $@

.venv-mindspore-newest/installed:
	$(PYTHON) -m venv .venv-mindspore-newest
	.venv-mindspore-newest/bin/pip install --quiet mindspore 'numpy<2'
	touch $@

.venv-torchft/installed:
	$(PYTHON) -m venv .venv-torchft
	.venv-torchft/bin/pip install --quiet --constraint constraints.txt torchft==0.2.0 'opentelemetry-sdk==1.39.*' numpy
	touch $@

# torch imports this one's plugin wherever it is installed, which would slow the other peers' starts.
.venv-lm-resiliency/installed: .venv/installed
	$(PIP) --no-deps --upgrade --target .venv-lm-resiliency lm-resiliency==0.2.0
	touch $@

# These two make no environment: a machine with a GPU has its own torch, and may have no network.
.PHONY: gpu-check gpu-wheels
GPU_PYTHON ?= 3.12

gpu-check:
	$(PYTHON) -m checks.gpu $(CHECK)

gpu-wheels:
	rm -rf build/gpu-wheels-$(GPU_PYTHON)
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--dest build/gpu-wheels-$(GPU_PYTHON) --requirement checks/gpu/wheels.txt
	du -sh build/gpu-wheels-$(GPU_PYTHON)

# torch's CUDA build takes 6 GB. tests/nccl/fake is written for the CUDA 13 and the NCCL that this one brings.
.venv-nccl/installed: pyproject.toml
	$(PYTHON) -m venv .venv-nccl
	.venv-nccl/bin/pip install --quiet --no-compile torch==2.14.1 pytest pytest-timeout --editable .
	touch $@
