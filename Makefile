VERSION := $(shell cat .python-version)
HAS_VERSION := import sys; sys.exit(not sys.version.startswith("$(VERSION)."))
PYTHON ?= $(shell for python in python$(VERSION) python3 "$$(uv python find $(VERSION) 2>/dev/null)"; do \
	"$$python" -c '$(HAS_VERSION)' 2>/dev/null && echo "$$python" && break; done)
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install run test lint

install: .venv/installed

# torchattacks, a peer for the tests and the benchmark, pins old packages that it does not need.
.venv/installed: pyproject.toml .python-version
	@test -n "$(PYTHON)" || { echo "Python $(VERSION) is needed. Get it from python.org, or with 'uv python install $(VERSION)'" \
		"or 'pyenv install $(VERSION)'. To name one: make PYTHON=/path/to/python" >&2; exit 2; }
	.venv/bin/python -c '$(HAS_VERSION)' 2>/dev/null || "$(PYTHON)" -m venv --clear .venv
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
