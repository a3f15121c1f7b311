# Every target sets up .venv by itself. It needs only Python 3.11 or later, with pip.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.moelora-ready
# These releases saved fused adapters in other ways, and the tests read what they write.
OLD_PEFT := 0.17.1 0.18.1 0.19.0

.PHONY: demo test lint setup

demo: $(READY)
	@$(BIN)/moelora demo

test: $(READY)
	$(BIN)/pytest $(PYTEST_ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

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
