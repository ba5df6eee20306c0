# Each target sets up its own environment in .venv. All that is needed is Python 3.11 or later.
PYTHON ?= $(firstword $(foreach name,python3.11 python3.12 python3.13 python3.14 python3,\
	$(shell $(name) -c 'import sys; assert sys.version_info >= (3, 11)' 2>/dev/null && echo $(name))))
KUBECONFIG ?= $(HOME)/.kube/config
BIN := .venv/bin
SMOKE := $(CURDIR)/.venv/smoke
# A file's tests share services, so they stay in one worker. Those marked `early` start first.
BY_FILE := --dist loadfile --no-loadscope-reorder
state_env = $(if $(STATE_ENV),--state-env="$(abspath $(STATE_ENV))")

.PHONY: demo test test-shared test-cluster test-gpu check lint bytecode clean
.PHONY: smoke smoke-lowest smoke-newest smoke-cluster wheel env-lowest env-newest
.PHONY: bench bench-peers bench-local bench-cluster
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/kt demo

# Tests often wait, so two cores keep several workers going.
test: bytecode
	$(BIN)/pytest -n 6 $(BY_FILE) -m "not gpu" $(ARGS)

# STATE_ENV is an env file that names PostgreSQL and a bucket, which this machine reaches.
test-shared: bytecode
	@test -n "$(STATE_ENV)" || { echo "Name the servers' env file with STATE_ENV=" >&2; exit 1; }
	$(BIN)/pytest -n 4 -m "shared and not cluster" $(state_env) tests $(ARGS)

# Here it is pods that reach them. The tests of several gateways have the machine to themselves, since a
# gateway that is starved for five seconds loses its lease.
test-cluster: bytecode
	$(BIN)/pytest -n 4 $(BY_FILE) -m "cluster and not alone" --kubeconfig="$(KUBECONFIG)" tests $(ARGS)
	$(BIN)/pytest -m alone --kubeconfig="$(KUBECONFIG)" tests/gateway/backends/kubernetes/test_spot.py $(ARGS)
	$(if $(STATE_ENV),$(BIN)/pytest -n 2 $(BY_FILE) -m "cluster and shared" --kubeconfig="$(KUBECONFIG)" $(state_env) tests $(ARGS))

test-gpu: bytecode
	$(BIN)/pytest -rs -m gpu tests/gpu $(ARGS)

check: lint
	$(BIN)/pytest -n 2 --quick $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The built wheel at both ends of what we claim. Needs python3.11 and micromamba.
smoke: smoke-lowest smoke-newest

# Beside tests/smoke, a file or two for each library. The slow ones come first.
SMOKE_TESTS := contract/test_web.py contract/test_calls.py contract/test_crashes.py cli/test_services.py cli/test_usage.py \
	smoke gateway/http gateway/routes/test_metrics.py gateway/backends/kubernetes/test_boot.py wire/codecs \
	cluster/test_kubeconfig.py
SMOKE_CLUSTER_TESTS := $(addprefix gateway/backends/kubernetes/test_,api_server.py backend.py) cluster/test_access.py

# These run outside the checkout's root, from which Python would import the source in place of the wheel.
smoke-lowest smoke-newest: smoke-%: env-%
	cd "$(SMOKE)" && $*/bin/kt demo
	cd "$(SMOKE)" && $*/bin/pytest -n 5 $(BY_FILE) $(SMOKE_TESTS:%=../../tests/%) $(ARGS)
	$(if $(STATE_ENV),$(if $(filter lowest,$*),cd "$(SMOKE)" && $*/bin/pytest -n 4 -m shared $(state_env) ../../tests/gateway/store $(ARGS)))

smoke-cluster: env-lowest
	cd "$(SMOKE)" && lowest/bin/pytest -n 2 $(BY_FILE) -m cluster --kubeconfig="$(abspath $(KUBECONFIG))" \
		$(SMOKE_CLUSTER_TESTS:%=../../tests/%) $(ARGS)

wheel: .venv/installed-dev
	$(BIN)/uv build --quiet --wheel --clear --out-dir "$(SMOKE)/dist"

# The libraries come first, and are then held, so that the tests' tools cannot raise them.
env-lowest: wheel
	$(BIN)/uv venv --quiet --clear --python python3.11 "$(SMOKE)/lowest"
	$(BIN)/uv pip compile --quiet --python "$(SMOKE)/lowest" --resolution lowest-direct --extra shared pyproject.toml \
		>"$(SMOKE)/lowest.txt"
	$(call install_wheel,lowest) --constraints "$(SMOKE)/lowest.txt"

env-newest: wheel
	rm -rf "$(SMOKE)/newest"
	micromamba create --quiet --yes --prefix "$(SMOKE)/newest" --override-channels --channel conda-forge python=3.14
	$(call install_wheel,newest)

install_wheel = $(BIN)/uv pip install --quiet --compile-bytecode --python "$(SMOKE)/$1" "$$(echo "$(SMOKE)"/dist/*.whl)[shared,test]"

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
