PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install -q
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/bitwright quantize $(DEMO_MODEL) --to mlx --bpw 4.5 --tokens 8192 -o out/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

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
