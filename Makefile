# Every target sets up .venv by itself. It needs only Python 3.11 or later, with pip.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.moelora-ready
# These releases saved fused adapters in other ways, and the tests read what they write.
OLD_PEFT := 0.17.1 0.18.1 0.19.0

.PHONY: demo test test-fast test-gpu sanitize lint setup

demo: $(READY)
	@$(BIN)/moelora demo

# The tests of a file share engines, so each file stays in one process.
test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

# Starts no engine.
test-fast: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/engine --fast $(PYTEST_ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu $(PYTEST_ARGS)

# Torch's caching allocator would hide a read or write past a tensor's end.
sanitize: $(READY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		--kernel-name 'regex=^_(shrink|gate|down|activate|total|sort|gather|gemm|sum|expand|quantise|embed|scale|absorb|replace)' \
		$(BIN)/python -m pytest -m gpu tests/kernels/test_kernels.py \
		tests/kernels/test_linear_kernels.py tests/kernels/test_extra_kernels.py \
		tests/kernels/test_expert_dora.py tests/kernels/test_int8_factors.py

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: $(READY)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"moelora needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv --without-pip $(VENV)

# uv installs vLLM's gigabytes far faster than pip. Debian's Python has pip but no ensurepip.
$(BIN)/uv: | $(BIN)/python
	$(PYTHON) -m pip --python $(BIN)/python install --quiet uv \
		|| { $(BIN)/python -m ensurepip && $(BIN)/python -m pip install --quiet uv; }

# Without bytecode, every engine process compiles its imports again.
$(READY): pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[vllm,test]'
	for release in $(OLD_PEFT); do $(BIN)/uv pip install --python $(BIN)/python --quiet \
		--no-deps --target $(VENV)/old-peft/$$release peft==$$release || exit; done
	@touch $@
