PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install demo test test-long test-timm test-lowest soak lint reference benchmark gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/treadle train

test: install
	$(PYTEST) -m "not long"

test-long: install
	$(PYTEST) -m long

# timm needs a torchvision, which needs one exact torch. So they have an environment of their own.
test-timm:
	$(PYTHON) -m venv .venv-timm
	.venv-timm/bin/python -m pip install --editable '.[dev,timm]'
	.venv-timm/bin/python -c "import timm"
	.venv-timm/bin/python -m pytest tests/transfer/test_timm.py

# The lowest version that pyproject.toml states of each dependency. Many have no wheels for a Python after 3.11.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/python -m pip install uv
	.venv-lowest/bin/uv pip install --python .venv-lowest --resolution lowest-direct --reinstall-package treadle \
		'.[tensorboard,timm,wandb]'
	.venv-lowest/bin/python -m tests.lowest_versions

soak: install
	$(BIN)/python -m tests.soak

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Graphcore's test files, from DIR. Each gets a process, since one leaves its precision policy set.
reference: install
	@test -d "$(DIR)" || { echo "usage: make reference DIR=folder" >&2; exit 2; }
	@scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && status=0 && \
	cp tests/reference_conftest.py "$$scratch/conftest.py" && \
	for file in "$(DIR)"/*.txt "$(DIR)"/*.py; do \
		[ -f "$$file" ] || continue; \
		name=$$(basename "$${file%.*}"); name=test_$${name#test_}.py; cp "$$file" "$$scratch/$$name" && \
		(cd "$$scratch" && "$(CURDIR)/$(BIN)/treadle" run -m pytest -q -rxf "$$name") || status=1; \
	done; \
	[ -n "$$name" ] || { echo "$(DIR) has no .txt or .py files" >&2; exit 2; }; exit $$status

gpu: install
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks.training_step --gpu --models resnet50 --contenders treadle

benchmark: install
	@test -d "$(PHOTOS)" || { echo "usage: make benchmark PHOTOS=folder-of-jpegs" >&2; exit 2; }
	$(if $(SETS),$(BIN)/python -m benchmarks.default_run $(SETS) --time-limit 60s)
	$(if $(RUN),$(BIN)/python -m benchmarks.shipping "$(RUN)")
	$(BIN)/python -m benchmarks.cpu_targets
	$(BIN)/python -m benchmarks.features $(SETS)
	$(BIN)/python -m benchmarks.training_step
	$(BIN)/python -m benchmarks.epoch
	$(BIN)/python -m benchmarks.loader "$(PHOTOS)"
	$(BIN)/python -m benchmarks.small_model
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.long_run
	$(BIN)/python -m benchmarks.keras_fit
	$(BIN)/python -m benchmarks.onnx_step
	$(BIN)/python -m benchmarks.recomputation
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.sharding
	$(BIN)/python -m benchmarks.dataset_size
