PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install -q
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_OUTPUT := out/demo-$(shell date +%Y%m%d-%H%M%S)
# Containers often turn bytecode off. Each import of llama.cpp's converter would then compile it again.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -q
PARALLEL := -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo gpu-kit test test-families test-system test-servers lint

demo: .venv/installed
	$(BIN)/bitwright quantize $(DEMO_MODEL) --to mlx --tokens 8192 -o $(DEMO_OUTPUT)
	$(BIN)/bitwright generate $(DEMO_OUTPUT) --prompt "What is the capital of France?" --max-tokens 32

# The wheels that benchmarks/gpu.sh needs on a GPU machine without a network, for that machine's Python.
GPU_PYTHON ?= 3.12
GPU_DOWNLOAD = $(BIN)/pip download -q --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) -d .gpu-kit \
	--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64
gpu-kit: .venv/installed
	rm -rf .gpu-kit
	$(GPU_DOWNLOAD) -r benchmarks/gpu-wheels.txt
	$(GPU_DOWNLOAD) "$$(unzip -p .gpu-kit/pydantic-*.whl '*/METADATA' | grep -o 'pydantic-core==[0-9.]*')"
	$(BIN)/pip wheel -q --no-deps -w .gpu-kit .

# Each test is in exactly one of the next three targets. pyproject.toml says what the markers mean.
test: .venv/installed-dev
	$(PYTEST) $(PARALLEL) -m "not families and not system"

test-families: .venv/installed-dev
	$(PYTEST) $(PARALLEL) -m "families and not system"

test-system: .venv/installed-dev
	$(PYTEST) $(PARALLEL) -m system

test-servers: .venv/installed-dev .venv/installed-servers
	$(PYTEST) tests/servers

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first and alone, so that a local CPU build is preferred where pip is configured with one.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) $$(grep '^torch==' constraints.txt)
	$(PIP) -c constraints.txt -e .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/installed-dev: .venv/installed tests/loaders.txt
	$(PIP) -c constraints.txt -e '.[dev]'
	$(PIP) --no-deps -r tests/loaders.txt
	$(PIP) --no-deps --upgrade --target .venv/vmlx mlx-lm==0.31.3 mlx-vlm==0.5.0
	touch $@

# vLLM needs an older Transformers, so it has an environment of its own. Of SGLang only a few files are run.
.venv/installed-servers: tests/servers/requirements.txt | .venv/installed
	$(PYTHON) -m venv .venv/vllm
	.venv/vllm/bin/pip install -q torch==2.13.0
	.venv/vllm/bin/pip install -q --no-compile --no-deps -r tests/servers/requirements.txt
	$(PIP) --no-compile --no-deps --upgrade --target .venv/sglang sglang==1.0.1
	touch $@
