# Every target sets up .venv/ and builds what it needs.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/dev
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python
CTEST_ARGS := --output-on-failure --no-tests=error --parallel $(CMAKE_BUILD_PARALLEL_LEVEL)
NEWEST := $(CURDIR)/.venv-newest
INSTALL_NEWEST := $(subst $(VENV)/bin/python,$(NEWEST)/bin/python,$(INSTALL))

CXX_FILES = $(shell find include src bindings tests examples -name '*.cpp' -o -name '*.cu' -o -name '*.h')

.PHONY: build demo test test-core test-operators test-models test-full test-bindings test-baseline test-cross test-sanitizers test-threads test-newest test-packs packs fuzz fuzz-core fuzz-indices fuzz-programs fuzz-cases bench bench-many-cores lint format clean configure-tests build-tests test-large

$(VENV)/ready: requirements/common.txt requirements/dev.txt requirements/dev-torchrec.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(INSTALL) -r requirements/common.txt -r requirements/dev.txt
	$(INSTALL) --no-deps -r requirements/dev-torchrec.txt
	touch $@

build: $(VENV)/ready
	$(INSTALL) --no-build-isolation --no-deps --reinstall --editable . -C build-dir=$(BUILD) \
	  $(if $(WERROR),-C cmake.define.OPSMITH_WERROR=$(WERROR))

demo: build
	$(VENV)/bin/python examples/train_recommender.py $(RATINGS) --publish build/demo

$(VENV)/ready-bench: $(VENV)/ready requirements/bench.txt
	$(INSTALL) -r requirements/bench.txt
	touch $@

bench: build $(VENV)/ready-bench
	$(VENV)/bin/opsmith bench

bench-many-cores: configure-tests
	$(VENV)/bin/cmake --build $(BUILD) --target opsmith_many_cores
	$(BUILD)/tests/cpp/opsmith_many_cores

configure-tests: build
	$(VENV)/bin/cmake -S . -B $(BUILD) -DOPSMITH_BUILD_TESTS=ON --log-level=WARNING

build-tests: configure-tests
	$(VENV)/bin/cmake --build $(BUILD)

# With `make -j2` the parts run side by side.
MODEL_TESTS := $(addprefix tests/python/,graph language quantize recommenders)
test: test-operators test-models test-core
test-core: build-tests
	$(VENV)/bin/ctest --test-dir $(BUILD) $(CTEST_ARGS) --label-exclude emulated
test-operators: build-tests
	$(VENV)/bin/pytest -q tests/python $(addprefix --ignore=,$(MODEL_TESTS)) $(PYTEST_ARGS)
test-models: build-tests
	$(VENV)/bin/pytest -q $(MODEL_TESTS) $(PYTEST_ARGS)

test-full: test test-bindings test-cross test-packs test-sanitizers test-threads test-newest
	OPSMITH_ISA=scalar $(VENV)/bin/pytest -q $(PYTEST_ARGS)

test-large: build
	$(VENV)/bin/pytest -q tests/large
	$(VENV)/bin/python scripts/scaling.py

# The bindings are built as one unit, which would hide a file's reliance on the one before it.
test-bindings: $(VENV)/ready
	find bindings/torch -name '*.cpp' | xargs -n 1 -P $(CMAKE_BUILD_PARALLEL_LEVEL) $(CXX) -std=c++20 \
	  -fsyntax-only -DTORCH_TARGET_VERSION=0x020b000000000000 -Iinclude -Isrc -Ibindings/torch \
	  -I$(BUILD)/generated -isystem $(wildcard $(VENV)/lib/*/site-packages/torch/include)

# A wheel in dist/ for each. They need nvcc, or Debian's hipcc.
ARCHITECTURES ?= sm_75 sm_80 sm_90 sm_100 sm_120 gfx1011
packs: $(VENV)/ready
	set -e; for name in $(ARCHITECTURES); do \
	  $(VENV)/bin/cmake -S packs -B build/packs/$$name -G Ninja -DARCHITECTURE=$$name; \
	  $(VENV)/bin/cmake --build build/packs/$$name; \
	  $(VENV)/bin/uv build --quiet --wheel --no-build-isolation -o dist build/packs/$$name \
	    --python $(VENV)/bin/python; \
	done

test-packs: configure-tests packs
	$(VENV)/bin/cmake --build $(BUILD) --target emulated_sm_90
	$(VENV)/bin/pytest -q tests/packs

# These builds of the core have no PyTorch in sight.
CONFIGURE_CORE = $(VENV)/bin/cmake -S . -G Ninja --log-level=WARNING -DOPSMITH_BUILD_TESTS=ON \
  -DCMAKE_PREFIX_PATH=$(wildcard $(VENV)/lib/*/site-packages)
CONFIGURE_DEBUG = $(CONFIGURE_CORE) -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-Og"

# These need qemu-user, and the packages that the toolchain files name.
test-baseline: build-tests
	nice $(VENV)/bin/ctest --test-dir $(BUILD) $(CTEST_ARGS) --tests-regex on_qemu64

test-cross: build-tests $(addprefix test-cross-,aarch64 arm riscv64)
	$(VENV)/bin/ctest --test-dir $(BUILD) $(CTEST_ARGS) --label-regex emulated
	$(VENV)/bin/python scripts/inner_loops.py build/aarch64

test-cross-%: $(VENV)/ready
	$(CONFIGURE_CORE) -B build/$* --toolchain $(CURDIR)/cmake/toolchains/$*.cmake -DOPSMITH_WERROR=ON \
	  -DFETCHCONTENT_SOURCE_DIR_GTEST=/usr/src/googletest -Wno-deprecated
	$(VENV)/bin/cmake --build build/$*
	$(VENV)/bin/ctest --test-dir build/$* $(CTEST_ARGS)

test-threads: demo
	$(CONFIGURE_DEBUG) -B build/threads -DOPSMITH_LEVELS=scalar -DCMAKE_CXX_FLAGS="-fsanitize=thread"
	$(VENV)/bin/cmake --build build/threads --target opsmith_thread_tests opsmith_serve_recommender
	setarch -R build/threads/tests/cpp/opsmith_thread_tests
	set -e; for place in memory mapped disk; do \
	  setarch -R build/threads/tests/cpp/opsmith_serve_recommender build/demo $$place; \
	done

# Watching the scope of every inlined vector would multiply the compile time.
test-sanitizers: $(VENV)/ready
	$(CONFIGURE_DEBUG) -B build/sanitize -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined \
	  -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
	$(VENV)/bin/cmake --build build/sanitize
	$(VENV)/bin/ctest --test-dir build/sanitize $(CTEST_ARGS) --label-exclude emulated

# It needs clang-19, libclang-rt-19-dev and libomp-19-dev. With `make -j2` two run side by side.
FUZZ_ARGS = -max_total_time=600 -timeout=20 -artifact_prefix=build/fuzz/
fuzz: fuzz-indices fuzz-programs fuzz-cases
fuzz-core: $(VENV)/ready
	$(CONFIGURE_DEBUG) -B build/fuzz -DCMAKE_CXX_COMPILER=clang++-19 -DOPSMITH_LEVELS=scalar \
	  -DCMAKE_CXX_FLAGS="-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
	$(VENV)/bin/cmake --build build/fuzz --target opsmith_fuzzer opsmith_program_fuzzer
	mkdir -p build/fuzz/indices build/fuzz/programs
fuzz-programs: fuzz-core
	build/fuzz/tests/cpp/opsmith_program_fuzzer build/fuzz/programs -max_len=64 -len_control=0 $(FUZZ_ARGS)
fuzz-indices: fuzz-core
	build/fuzz/tests/cpp/opsmith_fuzzer build/fuzz/indices -max_len=600 -len_control=0 $(FUZZ_ARGS)
fuzz-cases: build
	$(INSTALL) atheris==3.0.0
	$(VENV)/bin/python tests/fuzz/case_files.py build/fuzz/cases $(FUZZ_ARGS)

# The wheel built against the pinned PyTorch, unchanged, under the next releases of all three.
test-newest: build-tests
	test -d $(NEWEST) || $(VENV)/bin/uv venv --quiet --python $(VENV)/bin/python $(NEWEST)
	$(INSTALL_NEWEST) -r requirements/common.txt -r requirements/newest.txt
	$(INSTALL_NEWEST) --no-deps -r requirements/newest-torchrec.txt
	rm -rf build/wheel
	$(VENV)/bin/uv build --quiet --wheel --no-build-isolation -o build/wheel -C build-dir=$(BUILD) \
	  --python $(VENV)/bin/python
	$(INSTALL_NEWEST) --no-deps --reinstall build/wheel/*.whl
	$(NEWEST)/bin/pytest -q $(PYTEST_ARGS)

lint: configure-tests
	@$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	nice $(VENV)/bin/python scripts/tidy.py $(BUILD)

format: $(VENV)/ready
	@$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff check --fix-only --quiet
	$(VENV)/bin/ruff format

clean:
	rm -rf build dist
