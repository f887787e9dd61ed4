# Not the newest Python: stringzilla and Ray have no wheels for it.
PYTHON ?= python$(shell cat .python-version)
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
# `make run TEACHER=core` leaves torch out, for a teacher behind an API.
TEACHER ?= local
# `make run` and `make ui` share their history here.
export DAGSTER_HOME ?= $(CURDIR)/.dagster
# Without bytecode, every start of Dagster takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run review ui test test-slow lint bench bench-agents bench-cost bench-gateway bench-logs bench-images bench-wide bench-review bench-object-store bench-student constraints

run: $(VENV)/has-$(TEACHER) $(DAGSTER_HOME)/dagster.yaml
	@$(BIN)/distill-pipeline run
	@$(BIN)/distill-pipeline versions

review: $(VENV)/has-core
	@$(BIN)/distill-pipeline review

ui: $(VENV)/has-$(TEACHER) $(DAGSTER_HOME)/dagster.yaml
	$(BIN)/dagster dev --workspace workspace.yaml

test: $(VENV)/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-slow: $(VENV)/has-all
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal --durations 10

lint: $(VENV)/has-all
	ruff check . && ruff format --check . && mypy && lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.dataset_speed $(ARGS)

bench-agents: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.agent_speed $(ARGS)
	$(BIN)/python -m benchmarks.agent_concurrency
	$(BIN)/python -m benchmarks.regrade

bench-cost: $(VENV)/has-all
	$(BIN)/python -m benchmarks.cost_per_task $(ARGS)

bench-gateway: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.gateway_speed $(ARGS)

bench-logs: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.logs $(ARGS)

bench-images: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.images $(ARGS)

bench-wide: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.wide $(ARGS)

bench-review: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.review_page $(ARGS)

bench-object-store: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.object_store $(ARGS)

bench-student: $(VENV)/has-all
	$(BIN)/python -m benchmarks.student $(ARGS)

constraints: $(BIN)/uv
	uv pip compile pyproject.toml --upgrade --all-extras --universal \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(DAGSTER_HOME)/dagster.yaml:
	mkdir -p "$(DAGSTER_HOME)"
	cp distill_pipeline/cli/starter/dagster.yaml "$@"

$(BIN)/uv:
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) is needed. If it has another name: make PYTHON=NAME"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv==0.14.1

# pip, not uv: it takes a CPU or CUDA build from wherever your pip configuration points.
$(VENV)/has-torch: constraints.txt | $(BIN)/uv
	@echo "Installing torch. This can take a few minutes."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt torch
	@touch $@

$(VENV)/has-local: EXTRAS := [local]
$(VENV)/has-test: EXTRAS := [test]
$(VENV)/has-bench: EXTRAS := [test,bench]
$(VENV)/has-all: EXTRAS := [test,dev,student,litellm,ray]
$(VENV)/has-local $(VENV)/has-all: $(VENV)/has-torch
$(addprefix $(VENV)/has-,core local test bench all): pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing distill-pipeline$(EXTRAS) into $(VENV)."
	$(INSTALL) --editable '.$(EXTRAS)'
	@touch $@
