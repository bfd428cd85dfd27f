PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
CXX_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp')

.PHONY: run test lint format bench dist

run: .venv/.built
	$(BIN)/headrace generate HuggingFaceTB/SmolLM2-360M-Instruct --quantization int8 --chat --temperature 0 \
		--max-tokens 200 --prompt "How does a water wheel work?"

test: .venv/.built .venv/.with-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.built .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.with-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: .venv/.built .venv/.with-bench
	$(BIN)/python benchmarks/compare.py

# The sdist, and from it the wheel.
dist: | $(BIN)/pip
	$(BIN)/pip install --quiet build
	$(BIN)/python -m build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The build tools stay installed, so that a change to csrc/ recompiles only what it touches.
.venv/.built: $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet scikit-build-core "nanobind~=3.1" cmake ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

.venv/.with-%: pyproject.toml | .venv/.built
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation --editable ".[$*]"
	touch $@
