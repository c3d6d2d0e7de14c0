# Each target sets up what it needs in .venv.
PYTHON ?= python3
# The release that development and CI use. The package itself accepts 2.10 and newer.
TORCH ?= torch==2.13.0
# Options for pytest, the sweep or the demo, such as ARGS="-m gpu" or ARGS="--device cpu".
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/python install/packages.py --quiet
OLDEST := .venv/oldest-transformers
OLDEST_TORCH := .venv/oldest-torch
CONDA := build/conda-client
JAX := build/jax
VLLM := .venv/vllm
ADAPTER_TESTS := $(addprefix tests/compat/transformers/test_,models.py architectures.py packing.py)
CORE_TESTS := tests/core/test_call.py tests/core/test_without_torch.py::test_the_operators_are_registered_once_both_are_imported \
	tests/front tests/compat/sdpa tests/compat/test_tracing.py tests/kvcache/test_cache.py \
	tests/conformance/test_lazy.py tests/conformance/test_variants.py --ignore tests/front/backends
KERNELS := $(shell find src -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.hpp')
PARALLEL := --numprocesses logical --maxprocesses 16 --dist worksteal
SLOW := slow or pretrained

# Packages are installed without bytecode, so Python must be free to keep that of the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-jax test-oldest test-oldest-torch test-vllm sweep sweep-oldest lint format wheel plots
.PHONY: guide guide-serve guide-check guide-data

demo: .venv/.installed
	$(BIN)/attentile demo $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest $(PARALLEL) -m "not ($(SLOW))" $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest $(PARALLEL) -m "$(SLOW)" $(ARGS)

# ARGS="-m slow" runs the rest, which takes about ten minutes. tests/conftest.py would import torch.
test-jax: $(JAX)/.installed
	$(JAX)/bin/python -m pytest --confcutdir tests/jax tests/jax -m "not slow" $(ARGS)

# Plugins are named, since the newer huggingface_hub in .venv declares one that the older lacks.
test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/python -m pytest -p pytest_timeout $(ADAPTER_TESTS) $(ARGS)

test-oldest-torch: $(OLDEST_TORCH)/.installed
	$(OLDEST_TORCH)/bin/python -m pytest -m "not ($(SLOW))" $(CORE_TESTS) $(ARGS)

test-vllm: $(VLLM)/.installed
	PYTHONPATH=$(VLLM) VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 $(BIN)/python -m pytest tests/compat/vllm $(ARGS)

sweep: .venv/.installed-dev
	HF_HUB_OFFLINE=1 $(BIN)/python tests/helpers/sweep.py $(ARGS)

sweep-oldest: $(OLDEST)/.installed
	HF_HUB_OFFLINE=1 PYTHONPATH=$(OLDEST) $(BIN)/python tests/helpers/sweep.py $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict src

format: .venv/.installed-dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

wheel: .venv/.installed-dev
	$(BIN)/python -m build --wheel

plots: .venv/.installed-dev
	$(BIN)/python docs/benchmarks/plot.py

PNPM := cd guide && PATH="$(CURDIR)/guide/build/tools/bin:$$PATH" pnpm

guide: guide/node_modules/.installed
	$(PNPM) run build

guide-serve: guide
	$(PYTHON) guide/scripts/serve.py $(ARGS)

guide-check: guide
	$(PNPM) run check

guide-data: .venv/.installed-dev
	$(BIN)/python guide/export/library.py
	$(BIN)/python guide/export/models.py

guide/node_modules/.installed: guide/pnpm-lock.yaml guide/build/tools/.installed
	$(PNPM) install --frozen-lockfile --config.confirm-modules-purge=false
	touch $@

guide/build/tools/.installed: guide/scripts/toolchain.py | $(CONDA)/.installed
	$(CONDA)/bin/python $< "$(CURDIR)/$(@D)"
	touch $@

$(CONDA)/.installed: | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(CONDA)
	$(INSTALL) --python $(CONDA) "py-rattler==0.30.*"
	touch $@

# JAX needs Python 3.12. This environment has no torch, and gets attentile by the command that JAX's users are given.
$(JAX)/bin/python: | $(CONDA)/.installed
	$(CONDA)/bin/python guide/scripts/toolchain.py "$(CURDIR)/$(JAX)" python=3.12 pip

$(JAX)/.installed: install/jax/pyproject.toml $(shell find src -type f -not -name '*.pyc') | $(JAX)/bin/python $(BIN)/uv
	$(INSTALL) --python $(JAX) "jax==0.11.*" --requirements $< --extra test
	$(JAX)/bin/python -m pip install --quiet ./install/jax
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "uv==0.14.*"

.venv/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv "$(TORCH)" --editable .
	touch $@

# The import leaves the bytecode that pytest's workers would otherwise all compile at once.
.venv/.installed-dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --python .venv "$(TORCH)" --editable ".[dev]"
	$(BIN)/python -c "import torch._dynamo, transformers.modeling_utils"
	touch $@ .venv/.installed

$(OLDEST)/.installed: | .venv/.installed-dev
	$(INSTALL) --python .venv --upgrade --target $(OLDEST) "transformers==5.17.0"
	touch $@

$(VLLM)/.installed: tests/compat/vllm/requirements.txt | .venv/.installed-dev
	$(INSTALL) --python .venv --upgrade --no-deps --target $(VLLM) --requirements $<
	touch $@

# That torch's compiler imports setuptools, without declaring it.
$(OLDEST_TORCH)/.installed: pyproject.toml | $(BIN)/uv
	$(PYTHON) -m venv --without-pip $(OLDEST_TORCH)
	$(INSTALL) --python $(OLDEST_TORCH) "torch==2.10.0" setuptools --editable ".[test]"
	touch $@
