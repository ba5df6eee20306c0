# Each target sets up its own environment in .venv. All that is needed is Python 3.11 or later.
PYTHON ?= $(firstword $(foreach name,python3.11 python3.12 python3.13 python3,\
	$(shell $(name) -c 'import sys; assert sys.version_info >= (3, 11)' 2>/dev/null && echo $(name))))
KUBECONFIG ?= $(HOME)/.kube/config
BIN := .venv/bin

.PHONY: demo test test-cluster lint bench bench-peers bench-local bench-cluster bytecode clean
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/kt demo

# By name, the quick files come last, which leaves no core idle at the end.
test: bytecode
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-cluster: bytecode
	$(BIN)/pytest -n 3 --dist loadfile -m cluster --kubeconfig="$(KUBECONFIG)" tests $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-peers bench-local

bench-peers: .venv/installed-dev
	$(BIN)/python -m benchmarks install

bench-local: .venv/installed-dev
	$(BIN)/python -m benchmarks local $(ARGS)

bench-cluster: .venv/installed-dev
	$(BIN)/python -m benchmarks cluster --kubeconfig="$(KUBECONFIG)" $(ARGS)

# The tests start thousands of processes, and where Python may not write bytecode each would compile aiokt anew.
bytecode: .venv/installed-dev
	$(BIN)/python -m compileall -q aiokt gateway pod_server

clean:
	rm -rf .venv

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "aiokt needs Python 3.11 or later; name one with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
