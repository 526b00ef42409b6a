PYTHON ?= python3
# `make test PADDLE=gpu` needs Paddle's own index in PIP_EXTRA_INDEX_URL.
PADDLE ?= cpu
BIN := .venv/bin
KERNELS := $(shell find paddle_qb/kernels/csrc -type f)
CXX_FILES = $(shell find paddle_qb tests -name '*.h' -o -name '*.cpp' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

# pip would take a minute to compile every module, and few are used. So Python compiles those at
# their first import, and must be free to keep the result: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo expert-parallel test quick lint format clean

demo: .venv/with-report
	rm -rf runs/demo
	$(BIN)/paddle-qb train --out runs/demo/unbalanced --balance none
	$(BIN)/paddle-qb train --out runs/demo/balanced --compare runs/demo/unbalanced
	$(BIN)/paddle-qb report runs/demo/balanced runs/demo/unbalanced -o runs/demo/report.html

expert-parallel: .venv/with-example
	$(BIN)/python -m examples.expert_parallel

test: .venv/with-test
	$(BIN)/python tools/run_tests.py

quick: .venv/with-test
	$(BIN)/python -m pytest -q -m "not slow"

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/with-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf .venv build dist *.egg-info paddle_qb/kernels/libqb_*

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra. Installing also rebuilds the kernels.
.venv/with-%: pyproject.toml setup.py $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(PADDLE),$*]"
	touch $@
