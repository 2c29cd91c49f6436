PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
BASELINE := benchmarks/results/regression.json
STRATEGIES := zero1 zero2 zero3 zero2-offload zero3-offload zero3-nvme pipeline tp
OWN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

.PHONY: install demo test test-all test-fast lint format configs benchmark regression regression-baseline gpu-check soak benchmark-checkpoints planner-accuracy benchmark-peers

install: $(INSTALLED)

# torch goes first: DeepSpeed's build looks for it, and pip's own choice may not suit the GPUs.
$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	PYTHONPATH=. $(BIN)/python scripts/install_torch.py "$$(PATH='$(OWN_PATH)' command -v $(PYTHON))"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,classification,embedding,metrics,tensorboard]'
	touch $@

# Two ranks: on two GPUs, on the one GPU where there is only one, or on the CPU.
demo: install
	$(BIN)/python train.py --deepspeed ds_configs/zero3.json \
		--devices $$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

test: install
	$(BIN)/pytest -m 'not exhaustive'

test-all: install
	$(BIN)/pytest

test-fast: install
	$(BIN)/pytest -m 'not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

configs: install
	for name in $(STRATEGIES); do $(BIN)/ds-toolkit config --strategy $$name > ds_configs/$$name.json || exit; done

# FLAGS go to `ds-toolkit benchmark`, such as FLAGS="--devices 1 2 4".
benchmark: install
	$(BIN)/ds-toolkit benchmark $(FLAGS)

regression: install
	$(BIN)/ds-toolkit benchmark benchmarks/suites/regression.yaml --baseline $(BASELINE) --no_timing_gate

# After a change that is meant to cost more, or costs less.
regression-baseline: install
	$(BIN)/ds-toolkit benchmark benchmarks/suites/regression.yaml --json > $(BASELINE).partial
	mv $(BASELINE).partial $(BASELINE)

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

soak: install
	$(BIN)/python benchmarks/soak.py

benchmark-checkpoints: install
	$(BIN)/python benchmarks/checkpoint_cost.py

planner-accuracy: install
	$(BIN)/python benchmarks/planner_accuracy.py > benchmarks/results/planner.md

# DATA is a folder with the two workloads' files: see docs/results.md.
benchmark-peers: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[peers]'
	PYTHONPATH=benchmarks $(BIN)/python -m peers "$(DATA)" $(FLAGS)
