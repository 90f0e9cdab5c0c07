PYTHON ?= python3
BIN := .venv/bin
NOT_IN_CI := thorough or live or gpu

.PHONY: setup demo test test-cluster test-slurm test-vllm test-megatron test-gpu bench faults parsers compare-pools lint format docs
.PHONY: test-slow setup-tests setup-slurm setup-vllm setup-megatron test-combo2 test-workspace_lora

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt scripts/setup
	scripts/setup $(PYTHON) .venv
	touch $@

.venv/.dev: .venv/.ready
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Harbor as a whole needs Python 3.12 and much else. Its ATIF validator needs only pydantic.
.venv/harbor: | .venv/.ready
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --ignore-requires-python \
		--target $@ harbor==0.26.0

# More overrides go in ARGS, as in: make demo ARGS="seeds=[0,1,2]"
demo: .venv/.ready
	$(BIN)/rollbook run experiment=demo $(ARGS)

setup-tests: .venv/.dev .venv/harbor
	scripts/ensure-containers .venv
	scripts/ensure-chromium

test: lint setup-tests
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow and not ($(NOT_IN_CI))' $(ARGS)

test-slow: setup-tests
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'slow and not ($(NOT_IN_CI))' $(ARGS)

# The longest go first. Each run of `inside` has a Slurm of its own.
test-cluster: .venv/.dev
	$(MAKE) --jobs 2 --output-sync=line \
		test-combo2 test-megatron test-slurm test-vllm test-workspace_lora

setup-slurm setup-vllm setup-megatron: setup-%:
	tests/cluster/$*/setup

test-combo2: setup-megatron
test-combo2 test-workspace_lora: test-%: .venv/.dev setup-vllm setup-slurm
	tests/cluster/slurm/inside $(BIN)/pytest tests/cluster/chains/test_$*.py $(ARGS)

test-slurm: .venv/.dev setup-slurm
	tests/cluster/slurm/inside $(BIN)/pytest tests/cluster/slurm $(ARGS)

test-vllm: .venv/.dev setup-vllm
	$(BIN)/pytest tests/cluster/vllm $(ARGS)

# Its environment is not compiled ahead, so each process would compile torch anew.
test-megatron: setup-megatron
	PYTHONDONTWRITEBYTECODE= "$$(tests/cluster/megatron/setup)" -m pytest tests/cluster/megatron $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/pytest -m gpu tests/gpu $(ARGS)
	@if nvidia-smi --list-gpus >/dev/null 2>&1; then $(MAKE) test-megatron ARGS="-m gpu $(ARGS)"; \
	else echo "SKIPPED tests/cluster/megatron: needs a GPU, and nvidia-smi lists none"; fi

bench: .venv/.dev
	$(BIN)/python -m benchmarks.step $(ARGS)

# ARGS may name faults and scenarios, as in: make faults ARGS="kill game gc"
faults: .venv/.dev
	cd tests && ../$(BIN)/python -m faults $(ARGS)

# UPSTREAM holds clones of the data sets' own graders: see tests/upstream/pools.py.
compare-pools: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m upstream.pools $(UPSTREAM) $(ARGS)

# PARSERS is a copy of SWE-rebench V2's log_parsers.py, and ARGS names runners to run again.
parsers: .venv/.dev
	cd tests && ../$(BIN)/python -m runner_logs.make $(abspath $(PARSERS)) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/snakemake --lint

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: .venv/.dev
	$(BIN)/python scripts/reference.py
