PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
CXX_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp')

# Container images often set this. The tests start hundreds of processes, and each would compile Headrace anew.
unexport PYTHONDONTWRITEBYTECODE

FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)
# What reaches all the native code in a minute or two. `make sanitize SANITIZED_TESTS=...` runs others.
SANITIZED_TESTS := tests/fuzz/test_fuzz_native.py tests/native/test_boundary.py tests/backends/test_ops.py tests/backends/test_sampler.py \
	tests/backends/test_isa_choice.py tests/weights/test_gguf_types.py \
	tests/backends/test_head_screen.py tests/backends/test_kv_cache.py tests/weights/test_weight_cache.py \
	tests/weights/test_gguf.py::test_the_kernels_hold_each_types_exact_values \
	tests/engine/test_same_bits.py::test_in_a_crowd_with_any_chunks_and_threads \
	tests/loading/test_adapters.py::test_the_same_bits_alone_among_others_and_split \
	'tests/parallel/test_parallel.py::test_each_family_and_layout[qwen3-moe-gguf-t2 e c2]' \
	-k 'not (real_weights or follow_the_distribution or crowd and not 3-64 or others_and_split and not moe-int4)'

.PHONY: run check fast-tests test recipes sanitized-build sanitize lint format bench dist

run: .venv/.built
	$(BIN)/headrace generate HuggingFaceTB/SmolLM2-360M-Instruct --quantization int8 --chat --temperature 0 \
		--max-tokens 200 --prompt "How does a water wheel work?"

# The two run side by side, since mypy's first run takes as long as the tests.
check: .venv/.built .venv/.with-test .venv/.with-lint
	$(MAKE) --no-print-directory --jobs 2 lint fast-tests

# All but what tests/slow.txt lists and what needs the network.
fast-tests: .venv/.built .venv/.with-test
	$(BIN)/pytest --fast --quiet

# In the files' own order. Otherwise those with the fewest tests, which are the slowest, leave one process alone at the end.
test: .venv/.built .venv/.with-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The recipes of docs/recipes.md with the libraries themselves, which `test` leaves out.
recipes: .venv/.built .venv/.with-test .venv/.with-recipes
	$(BIN)/pytest tests/test_recipes.py

# Linux and GCC only.
sanitized-build: .venv/.built
	$(BIN)/cmake -S . -B build/sanitize -G Ninja --log-level=WARNING -DHEADRACE_SANITIZE=ON -DHEADRACE_ISAS='avx2|neon' \
		-DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
		-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	$(BIN)/cmake --build build/sanitize

# Threads and exchanges under ThreadSanitizer; then tests on a build with AddressSanitizer and UndefinedBehaviorSanitizer.
# Without address randomisation, older sanitisers start on newer kernels too.
sanitize: sanitized-build .venv/.with-test
	TSAN_OPTIONS=halt_on_error=1 $(FIXED_ADDRESSES) build/sanitize/thread_stress
	$(FIXED_ADDRESSES) tests/native/sanitized/run $(BIN)/python build/sanitize $(SANITIZED_TESTS)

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
