PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
INSTALLED := $(VENV)/.installed
BASELINE := benchmarks/results/regression.json
STRATEGIES := zero1 zero2 zero3 zero2-offload zero3-offload zero3-nvme pipeline tp
BUNDLE := dist/gpu-bundle
BUNDLE_PYTHON ?= 3.12
BUNDLE_VENV := build/gpu-check
LLAMAFACTORY := build/llamafactory
# The release that torch 2.13 pins.
TRITON := triton==3.7.1
TRITON_FOLDER := $(VENV)/triton-for-tests
OWN_PATH := $(PATH)
MACHINE_PYTHON := $(shell command -v $(PYTHON))
export PATH := $(BIN):$(PATH)

.PHONY: install seaweedfs demo picture test test-all test-versions test-fast fuzz lint format configs benchmark regression regression-baseline peers gpu-bundle gpu-check soak newcomer benchmark-scale benchmark-checkpoints architectures planner-accuracy benchmark-long-rows benchmark-hybrids benchmark-images benchmark-peers

install: $(INSTALLED)

# torch goes first: DeepSpeed's build looks for it, and pip's own choice may not suit the GPUs.
# A torch for CPUs brings no Triton. The tests that compile kernels get one in a folder that nothing else imports from.
$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	PYTHONPATH=. $(BIN)/python scripts/install_torch.py $(MACHINE_PYTHON)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bitsandbytes,classification,embedding,metrics,peers,s3,speech,sweep,tensorboard]'
	$(BIN)/python -c 'import triton' 2>/dev/null || \
		$(BIN)/pip install --quiet --no-deps --upgrade --target $(TRITON_FOLDER) $(TRITON)
	touch $@

# The S3-compatible server for the tests of object storage, which skip without it.
seaweedfs: $(VENV)/seaweedfs/bin/weed
$(VENV)/seaweedfs/bin/weed: | $(INSTALLED)
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/seaweedfs --channel conda-forge seaweedfs

# Two ranks: on two GPUs, on the one GPU where there is only one, or on the CPU.
demo: install
	$(BIN)/python train.py --deepspeed ds_configs/zero3.json \
		--devices $$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)') $(FLAGS)

# The README's picture.
picture: install
	mkdir -p build
	FORCE_COLOR=1 $(MAKE) --silent demo FLAGS=--disable_tqdm > build/demo.txt
	$(BIN)/python scripts/picture.py 'make demo' < build/demo.txt > docs/demo.svg

# Two tests run at a time, but only one job of several ranks: see tests/support/turns.py.
test: install
	$(PYTEST) -m 'not exhaustive'

test-all: install
	$(PYTEST)
	$(MAKE) test-versions

# A sample of the parity tests, on the oldest and the newest libraries that setup.cfg allows. Offloading is left out,
# since its op takes minutes to compile for each torch.
VERSION_SETS ?= oldest newest
VERSION_TESTS ?= tests/compat \
	$(addprefix tests/train/test_parity.py::test_,strategy_equals_one_process shipped_config_trains_as_it_is \
		activation_checkpointing other_architectures_under_zero3 bf16_follows_fp32) \
	$(addprefix tests/parallel/test_model_parallel.py::test_,stages_equal_one_process tensor_parallel_equals_one_process) \
	tests/train/test_compile.py::test_compiled_packs_equal_one_process_from_one_graph \
	tests/checkpoints/test_resume.py::test_a_run_that_changes_its_layout_at_every_step
test-versions: $(VERSION_SETS:%=build/versions/%/.installed)
	for name in $(VERSION_SETS); do \
		VERSION_SET=$$name PYTHONDONTWRITEBYTECODE= build/versions/$$name/bin/python -m pytest \
			-m 'not exhaustive' -k 'not offload' $(VERSION_TESTS) || exit; \
	done

# Each environment holds only the packages that differ from $(VENV), and imports the rest from there. It takes 5 GB,
# since PyPI's torch comes with CUDA.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
build/versions/%/.installed: constraints/%.txt | $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(@D)/bin/python $(SITE_PACKAGES))/development.pth"
	ln -s $(BIN)/ninja $(@D)/bin/ninja
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@

test-fast: install
	$(PYTEST) -m 'not slow and not exhaustive'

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

# Liger without its dependencies: Triton comes with a torch for CUDA, and must be that torch's own.
peers: install
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps liger-kernel

gpu-bundle: peers
	$(BIN)/python scripts/gpu_bundle.py $(BUNDLE) --pack_for $(BUNDLE_PYTHON)

$(BUNDLE_VENV)/.installed: $(wildcard $(BUNDLE)/*)
	$(MACHINE_PYTHON) scripts/gpu_bundle.py $(BUNDLE) --install_into $(BUNDLE_VENV)
	touch $@

# From the bundle if there is one, with no network. FLAGS name parts, such as FLAGS="tests plan": see docs/gpus.md.
ifeq ($(wildcard $(BUNDLE)/*.whl),)
gpu-check: peers
	PYTHONPATH=benchmarks:$(TRITON_FOLDER) $(BIN)/python -m gpu_check $(FLAGS)
else
# Containers often forbid bytecode, and each of the check's many processes would compile transformers anew.
gpu-check: export PYTHONDONTWRITEBYTECODE =
gpu-check: $(BUNDLE_VENV)/.installed
	PYTHONPATH=benchmarks PATH='$(abspath $(BUNDLE_VENV))/bin:$(OWN_PATH)' python -m gpu_check $(FLAGS)
endif

soak: install seaweedfs
	unshare --map-root-user --mount $(BIN)/python -m tests.soak $(FLAGS)

# DATA is a folder with public files: see docs/results.md.
newcomer: install
	$(BIN)/python -m tests.newcomer "$(DATA)" $(FLAGS)

benchmark-scale: install
	$(BIN)/python benchmarks/scale.py $(FLAGS)
	$(BIN)/python benchmarks/scheduling.py

benchmark-checkpoints: install
	$(BIN)/python benchmarks/checkpoint_cost.py

architectures: install
	$(BIN)/python -m tests.architectures > docs/architectures.md

planner-accuracy: install
	$(BIN)/python benchmarks/planner_accuracy.py > benchmarks/results/planner.md

benchmark-long-rows: install
	PYTHONPATH=benchmarks $(BIN)/python benchmarks/long_rows.py $(FLAGS)

benchmark-hybrids: install
	PYTHONPATH=benchmarks $(BIN)/python benchmarks/hybrids.py "$(DATA)" $(FLAGS)

benchmark-images: peers
	PYTHONPATH=.:benchmarks $(BIN)/python benchmarks/images.py $(FLAGS)

$(LLAMAFACTORY)/.installed: benchmarks/peers/llamafactory-requirements.txt
	$(PYTHON) -m venv $(LLAMAFACTORY)
	$(LLAMAFACTORY)/bin/pip install --quiet --requirement $< \
		torch==$$($(BIN)/python -c 'import torch; print(torch.__version__.partition("+")[0])')
	$(LLAMAFACTORY)/bin/pip install --quiet --no-deps llamafactory==0.9.5
	touch $@

# DATA is a folder with the workloads' files: see docs/results.md.
benchmark-peers: peers $(LLAMAFACTORY)/.installed
	PYTHONPATH=benchmarks $(BIN)/python -m peers "$(DATA)" $(FLAGS)

# The parsers' properties on SCALE times as many examples as `make test` has. Another SEED gives other examples.
SCALE ?= 50
SEED ?= 1
fuzz: install
	FUZZ_SCALE=$(SCALE) FUZZ_SEED=$(SEED) $(BIN)/pytest tests/fuzz --timeout 0
