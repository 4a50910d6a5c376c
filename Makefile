# Every target sets up .venv/ and builds what it needs.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BUILD := build/dev
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
INSTALL := $(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(VENV)/bin/python

CXX_FILES = $(shell find include src bindings tests examples -name '*.cpp' -o -name '*.h')

.PHONY: build demo test test-full bench lint format clean configure-tests

$(VENV)/ready: requirements-dev.txt requirements-torchrec.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(INSTALL) -r requirements-dev.txt
	$(INSTALL) --no-deps -r requirements-torchrec.txt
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

# Also builds the core with no PyTorch in sight, and runs it under the sanitizers.
test-full: test
	$(VENV)/bin/cmake -S . -B build/sanitize -G Ninja --log-level=WARNING -DOPSMITH_BUILD_TESTS=ON \
	  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-Og" \
	  -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all"
	$(VENV)/bin/cmake --build build/sanitize
	$(VENV)/bin/ctest --test-dir build/sanitize --output-on-failure --parallel 2
	OPSMITH_ISA=scalar $(VENV)/bin/pytest -q $(PYTEST_ARGS)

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
