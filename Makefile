PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/bitwright quantize $(DEMO_MODEL) --to mlx --bpw 4.5 --tokens 8192 -o out/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed-dev
	$(BIN)/pytest -q

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first and alone, so that a local CPU build is preferred where pip is configured with one.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed tests/loaders.txt
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	$(BIN)/pip install -q --no-deps -r tests/loaders.txt
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/vmlx mlx-lm==0.31.3
	touch $@
