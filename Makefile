PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
INSTALLED := .venv/installed
# These need the cluster to themselves.
ALONE := tests/e2e/test_installation.py tests/e2e/test_releases.py
SAMPLE = --seed $(SEED) $(if $(LONG),--long) $(if $(ALL),--all)
# The GPU tests and the cluster tests run every case, unless LONG=1 asks for a sample.
CASES = $(if $(LONG),$(SAMPLE),--all)
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: help install tools demo test gpu gpu-check e2e e2e-together e2e-alone bench faults lint format generate lock

help: ## List the targets
	@awk -F ':.*## ' 'NF == 2 { printf "make %-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Make .venv, with the CPU build of torch where there is no GPU

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	hack/install-torch $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

tools: .tools/installed ## Fetch helm, Prometheus, Lua and the other programs without which some tests skip

.tools/installed: hack/tools
	hack/tools
	touch $@

demo: install ## Fine-tune a small real model, and compare its answers and its metrics with the base's
	$(BIN)/kubetune run examples/demo/job.yaml --output runs/demo
	$(BIN)/kubetune evaluate runs/demo --base

test: install ## Run the tests that need no cluster: a sample chosen by SEED, or with ALL=1 every case
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(SAMPLE)

gpu: install ## Run the GPU tests on two simulated devices
	HOSTCUDA_DEVICES=2 $(BIN)/pytest -m gpu $(CASES)

# It installs nothing, since a GPU machine may have no network. Without .venv it takes PYTHON's packages.
gpu-check: ## Test and time on this machine's GPUs, going on where it stopped. It takes PIECES, MINUTES and RESULTS
	set -f; $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(PIECES) $(MINUTES:%=--minutes %) $(RESULTS:%=--results %)

e2e: e2e-together e2e-alone ## Run the cluster tests against KUBECONFIG

e2e-together: install
	$(BIN)/pytest -m e2e $(CASES) tests/e2e --numprocesses 4 --dist loadfile $(ALONE:%=--ignore %)

e2e-alone: install
	for file in $(ALONE); do $(BIN)/pytest -m e2e $(CASES) $$file || exit; done

faults: install ## Run the slow cluster tests, which break hack/testcluster's nodes, disk and API server
	$(BIN)/pytest -m faults tests/e2e/test_faults.py
	$(BIN)/pytest -m faults tests/e2e/test_releases.py

bench: install ## Compare speed and memory with TRL, on the files in KUBETUNE_TEST_DATA. QUICK=1 takes five minutes
	$(BIN)/python -m benchmarks.speed "$(KUBETUNE_TEST_DATA)" $(if $(QUICK),--case lora --best --steps 2 --minutes 5)

lint: install ## Check style, types and the layers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: install ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

generate: install ## Rewrite the CRD and docs/spec.md from the models
	$(BIN)/python hack/generate.py

lock: ## Pin the versions that are now in .venv
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt
