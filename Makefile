PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PEERS := .venv-nvflare
WIRE := common/flare_common/protocol/wire

# Without cached bytecode, every process that imports torch starts seconds later.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-flower test-examples test-browser test-proxies test-broker test-field lint docs proto testbed bench peers

demo: $(READY)
	$(BIN)/flare-lab demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist worksteal

# Needs chromium on the PATH, or named in CHROMIUM.
test-browser: $(READY)
	$(BIN)/pytest -q tests/browser/test_*.py

# Needs haproxy, nginx and tinyproxy on the PATH. The tests start them on loopback.
test-proxies: $(READY)
	$(BIN)/pytest -q -n 2 tests/proxies/test_*.py

# Needs nats-server on the PATH. The tests start it on loopback.
test-broker: $(READY)
	$(BIN)/pytest -q -n 2 tests/broker/test_*.py

# The slow faults: tasks that crash or hang, kills during a change of task, and most of the schedules.
test-field: $(READY)
	$(BIN)/pytest -q -n 2 tests/field/test_*.py

testbed:
	$(PYTHON) -u docker/testbed.py $(if $(FAULTS),--faults) $(if $(GATEWAYS),--gateways)

test-examples: $(READY)
	$(BIN)/uv pip install -q -p .venv -c constraints.txt -e '.[examples]' --group notebook
	$(BIN)/pytest -q -n 2 tests/examples

# Against a real SuperLink, stock SuperNodes and Ray. Ray looks for a cloud around it, so these get
# a network of nothing but loopback. Needs iproute2.
test-flower: $(READY)
	$(BIN)/uv pip install -q -p .venv -c constraints.txt -e '.[dev,ray]'
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest -q -n 2 tests/flower_runtime'

# DATA is the folder that holds MNIST/. Run it on an idle machine.
# TEXT=FILE adds distilgpt2's memory, which needs the extra `examples`.
bench: peers
	@test -d "$(DATA)" || { echo "Name the folder that holds MNIST/: make bench DATA=DIR"; exit 2; }
	$(BIN)/uv pip install -q -p .venv -c constraints.txt -e '.[peft]'
	$(BIN)/python -m benchmarks.long_run
	$(BIN)/python -m benchmarks.status_page
	$(BIN)/python -m benchmarks.scoring_and_export
	$(BIN)/python -m benchmarks.operations
	$(BIN)/python -m benchmarks.codec --data "$(DATA)"
	$(BIN)/python -m benchmarks.sampled_round
	$(BIN)/python -m benchmarks.fleet_scale
	$(BIN)/python -m benchmarks.device_cost $(if $(TEXT),--text "$(TEXT)")
	$(BIN)/python -m benchmarks.simulated_fleet
	$(BIN)/python -m benchmarks.bookkeeping --huge
	$(BIN)/python -m benchmarks.peers --data "$(DATA)"

peers: $(PEERS)/.ready

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/uv pip install -q -p .venv -c constraints.txt --group docs
	$(BIN)/mkdocs build

proto: $(READY)
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(WIRE) --pyi_out=$(WIRE) proto/*.proto

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install -q uv -c constraints.txt; }
	$(BIN)/uv pip install -q -p .venv -c constraints.txt -e '.[dev]'
	touch $@

$(PEERS)/.ready: $(READY)
	$(BIN)/uv venv -q --allow-existing -p $(BIN)/python $(PEERS)
	$(BIN)/uv pip install -q -p $(PEERS) -c constraints.txt -e . --group peers
	touch $@
