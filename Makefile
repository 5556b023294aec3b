PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install run test lint

install: .venv/installed

# torchattacks, a peer for the tests and the benchmark, pins old packages that it does not need.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	.venv/bin/pip install --quiet --no-deps torchattacks
	touch $@

run: install
	.venv/bin/dvc repro

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test: lint
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist worksteal
