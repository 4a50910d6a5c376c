# Every target sets up .venv/ and builds what it needs.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/dev
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python
NEWEST := $(CURDIR)/.venv-newest
INSTALL_NEWEST := $(subst $(VENV)/bin/python,$(NEWEST)/bin/python,$(INSTALL))

CXX_FILES = $(shell find include src bindings tests examples -name '*.cpp' -o -name '*.cu' -o -name '*.h')

.PHONY: build demo test test-full test-sanitizers test-threads test-newest test-packs packs bench lint format clean configure-tests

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
	$(VENV)/bin/python examples/train_recommender.py $(RATINGS)

bench: build
	$(VENV)/bin/opsmith bench

configure-tests: build
	$(VENV)/bin/cmake -S . -B $(BUILD) -DOPSMITH_BUILD_TESTS=ON --log-level=WARNING

test: configure-tests
	$(VENV)/bin/cmake --build $(BUILD)
	$(VENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel 2
	$(VENV)/bin/pytest -q $(PYTEST_ARGS)

test-full: test test-packs test-sanitizers test-threads test-newest
	OPSMITH_ISA=scalar $(VENV)/bin/pytest -q $(PYTEST_ARGS)

# A wheel in dist/ for each. They need nvcc, or Debian's hipcc.
ARCHITECTURES ?= sm_80 sm_90 gfx1011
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
  -DCMAKE_PREFIX_PATH=$(wildcard $(VENV)/lib/*/site-packages) \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-Og"

test-threads: $(VENV)/ready
	$(CONFIGURE_CORE) -B build/threads -DOPSMITH_SCALAR_ONLY=ON -DCMAKE_CXX_FLAGS="-fsanitize=thread"
	$(VENV)/bin/cmake --build build/threads --target opsmith_thread_tests
	setarch -R build/threads/tests/cpp/opsmith_thread_tests

# Watching the scope of every inlined vector would multiply the compile time.
test-sanitizers: $(VENV)/ready
	$(CONFIGURE_CORE) -B build/sanitize -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined \
	  -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope"
	$(VENV)/bin/cmake --build build/sanitize
	$(VENV)/bin/ctest --test-dir build/sanitize --output-on-failure --parallel 2

# The wheel built against the pinned PyTorch, unchanged, under the next releases of all three.
test-newest: build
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
	$(VENV)/bin/python scripts/tidy.py $(BUILD)

format: $(VENV)/ready
	@$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff check --fix-only --quiet
	$(VENV)/bin/ruff format

clean:
	rm -rf build dist
