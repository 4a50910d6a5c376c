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

.PHONY: build demo wheel packs bench bench-many-cores lint format clean configure-tests build-tests
.PHONY: test test-core test-operators test-models test-full test-bindings test-baseline test-cross
.PHONY: test-scalar test-sanitizers test-threads test-newest test-packs test-packages test-large
.PHONY: fuzz fuzz-core fuzz-python fuzz-indices fuzz-programs fuzz-deltas fuzz-gguf fuzz-cases

$(VENV)/ready: requirements/common.txt requirements/dev.txt requirements/dev-torchrec.txt requirements/googletest.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(INSTALL) -r requirements/common.txt -r requirements/dev.txt
	$(INSTALL) --no-deps -r requirements/dev-torchrec.txt
	$(INSTALL) --no-deps -r requirements/googletest.txt --target $(VENV)/googletest \
	  --python-version 3.11 --python-platform x86_64-manylinux_2_28
	touch $@

build: $(VENV)/ready
	$(INSTALL) --no-build-isolation --no-deps --reinstall --editable . -C build-dir=$(BUILD) \
	  $(if $(WERROR),-C cmake.define.OPSMITH_WERROR=$(WERROR))

demo: build
	$(VENV)/bin/python examples/train_recommender.py $(RATINGS) --publish build/demo

# A manylinux wheel and the source, in dist/. PyTorch's library is the user's own, and is loaded first.
wheel: build
	rm -rf build/wheel dist/opsmith-*
	$(VENV)/bin/uv build --quiet --wheel --no-build-isolation -o build/wheel -C build-dir=$(BUILD) \
	  --python $(VENV)/bin/python
	$(VENV)/bin/auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/wheel/*.whl
	$(VENV)/bin/uv build --quiet --sdist --no-build-isolation -o dist --python $(VENV)/bin/python

$(VENV)/ready-bench: $(VENV)/ready requirements/bench.txt
	$(INSTALL) -r requirements/bench.txt
	touch $@

# scripts/performance_page.py puts its results into the docs.
bench: build $(VENV)/ready-bench
	$(VENV)/bin/opsmith bench --save build/bench.json

bench-many-cores: configure-tests
	$(VENV)/bin/cmake --build $(BUILD) --target opsmith_many_cores
	$(BUILD)/tests/cpp/opsmith_many_cores

# The JSON headers are among the installed packages.
CONFIGURE_TESTS = $(VENV)/bin/cmake -S . --log-level=WARNING -DOPSMITH_BUILD_TESTS=ON \
  -DOPSMITH_GTEST_SOURCE=$(VENV)/googletest/src/gtest_vendor \
  -DCMAKE_PREFIX_PATH=$$(echo $(VENV)/lib/*/site-packages)
configure-tests: build
	$(CONFIGURE_TESTS) -B $(BUILD)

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

# What writes to build/dev comes first. The rest runs two parts at a time, the longest ones first.
FULL_TESTS := test-sanitizers test-models test-cross test-operators test-newest test-scalar \
  test-packs test-threads test-bindings test-core
test-full:
	$(MAKE) --jobs=1 wheel build-tests
	OMP_WAIT_POLICY=passive $(MAKE) --jobs=2 --output-sync=line $(FULL_TESTS) \
	  $(addprefix --old-file=,build configure-tests build-tests wheel)

# The C++ tests run at every level. These add PyTorch as an oracle for the portable kernels.
SCALAR_TESTS := $(addprefix tests/python/,attention conv elementwise formats gemm random signal sparse \
  embedding/test_optimizers.py serving/test_against_fbgemm.py graph/test_operators.py)
test-scalar: build-tests
	OPSMITH_ISA=scalar $(VENV)/bin/pytest -q $(SCALAR_TESTS) $(PYTEST_ARGS)

test-large: build
	$(VENV)/bin/pytest -q tests/large

# It installs each form of the package into new environments, as a user would.
test-packages: wheel configure-tests
	$(VENV)/bin/pytest -q tests/packages $(PYTEST_ARGS)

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

test-packs: build-tests packs
	$(VENV)/bin/cmake --build $(BUILD) --target emulated_sm_90
	$(VENV)/bin/pytest -q tests/packs

# These builds of the core have no PyTorch in sight.
CONFIGURE_CORE = $(CONFIGURE_TESTS) -G Ninja
CONFIGURE_DEBUG = $(CONFIGURE_CORE) -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-Og"

# These need qemu-user, and the packages that the toolchain files name.
test-baseline: build-tests
	nice $(VENV)/bin/ctest --test-dir $(BUILD) $(CTEST_ARGS) --tests-regex on_qemu64

test-cross: $(addprefix test-cross-,aarch64 arm riscv64 x86)
	$(VENV)/bin/python scripts/inner_loops.py build/aarch64

test-cross-x86: build-tests
	$(VENV)/bin/ctest --test-dir $(BUILD) $(CTEST_ARGS) --label-regex emulated

test-cross-%: $(VENV)/ready
	$(CONFIGURE_CORE) -B build/$* --toolchain $(CURDIR)/cmake/toolchains/$*.cmake -DOPSMITH_WERROR=ON
	$(VENV)/bin/cmake --build build/$*
	$(VENV)/bin/ctest --test-dir build/$* $(CTEST_ARGS)

test-threads: demo
	$(CONFIGURE_DEBUG) -B build/threads -DOPSMITH_LEVELS=scalar -DCMAKE_CXX_FLAGS="-fsanitize=thread"
	$(VENV)/bin/cmake --build build/threads --target opsmith_thread_tests opsmith_serve_recommender
	setarch -R build/threads/tests/cpp/opsmith_thread_tests
	set -e; for place in memory mapped disk; do \
	  setarch -R build/threads/tests/cpp/opsmith_serve_recommender build/demo $$place; \
	done

# It builds every level that this machine can run. Watching the scope of every inlined vector would
# multiply the compile time.
RUNNABLE_LEVELS = $$($(VENV)/bin/python -c 'import opsmith; print(*opsmith.info()["available_isas"], sep=";")')
test-sanitizers: build
	$(CONFIGURE_DEBUG) -B build/sanitize -DOPSMITH_LEVELS="$(RUNNABLE_LEVELS)" \
	  -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined \
	  -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
	$(VENV)/bin/cmake --build build/sanitize
	$(VENV)/bin/ctest --test-dir build/sanitize $(CTEST_ARGS) --label-exclude emulated

# It needs clang-19, libclang-rt-19-dev and libomp-19-dev. With `make -j2` two run side by side.
FUZZ_ARGS = -max_total_time=600 -timeout=20 -artifact_prefix=build/fuzz/
fuzz: fuzz-indices fuzz-programs fuzz-deltas fuzz-gguf fuzz-cases
fuzz-core: $(VENV)/ready
	$(CONFIGURE_DEBUG) -B build/fuzz -DCMAKE_CXX_COMPILER=clang++-19 -DOPSMITH_LEVELS=scalar \
	  -DCMAKE_CXX_FLAGS="-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
	$(VENV)/bin/cmake --build build/fuzz --target fuzz_indices fuzz_programs fuzz_deltas
fuzz-indices fuzz-programs fuzz-deltas: fuzz-%: fuzz-core
	mkdir -p build/fuzz/$*
	build/fuzz/tests/cpp/fuzz_$* build/fuzz/$* -max_len=$(if $(filter indices,$*),600,64) -len_control=0 $(FUZZ_ARGS)
fuzz-python: build
	$(INSTALL) atheris==3.0.0
fuzz-gguf: fuzz-python
	PYTHONPATH=tests/python $(VENV)/bin/python tests/fuzz/gguf_files.py build/fuzz/gguf \
	  -max_len=64 -len_control=0 -rss_limit_mb=4096 $(FUZZ_ARGS)
fuzz-cases: fuzz-python
	$(VENV)/bin/python tests/fuzz/case_files.py build/fuzz/cases $(FUZZ_ARGS)

# The wheel built against the pinned PyTorch, unchanged, under the next releases of all three. The
# kernels are the same ones, so these are the tests of what leans on PyTorch, FBGEMM or TorchRec.
NEWEST_TESTS := $(addprefix tests/python/,battery dense plugin stored collective/test_backend.py \
  embedding/test_training_tools.py graph/test_backend.py graph/test_operators.py graph/test_program.py \
  language/test_architectures.py recommenders/test_torchrec_models.py test_command_line.py)
test-newest: build-tests wheel
	test -d $(NEWEST) || $(VENV)/bin/uv venv --quiet --python $(VENV)/bin/python $(NEWEST)
	$(INSTALL_NEWEST) -r requirements/common.txt -r requirements/newest.txt
	$(INSTALL_NEWEST) --no-deps -r requirements/newest-torchrec.txt
	$(INSTALL_NEWEST) --no-deps --reinstall dist/opsmith-*.whl
	$(NEWEST)/bin/pytest -q $(NEWEST_TESTS) $(PYTEST_ARGS)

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
